function copyCommand(button) {
  // navigator.clipboard is undefined in a page that is served over plain HTTP.
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

async function initializePage() {
  for (const button of findElements("[data-copy]")) button.onclick = () => copyCommand(button);
  if (contents.candidates.length) await initializeSelector();
  if (contents.replay) await initializeReplay(contents.replay);
  for (const figure of findElements(".chart:not([hidden])")) {
    await new Promise(setTimeout); // yield, so that input is handled between plots
    await getPlot(figure.id);
  }
}

initializePage().then(
  () => (document.body.dataset.status = "complete"),
  (error) => {
    document.body.dataset.status = "failed";
    throw error;
  },
);
