// Lets the reader select a candidate by its marker, its row in the front, or the dropdown.
async function initializeSelector() {
  const { candidates, commands } = contents;
  const [dropdown, panel] = [findElement("#candidate"), findElement("#selected")];
  const plotsWithClickHandler = new Set();
  dropdown.append(...candidates.map(({ id, label }) => new Option(`${id}: ${label}`, id)));

  function createStageRow([name, layers, outputShape, macs, fraction]) {
    const row = findElement("template", panel).content.cloneNode(true);
    const texts = [name, outputShape, `${macs}, ${Math.round(100 * fraction)}%`, layers];
    findElements("b, span", row).forEach((element, index) => (element.textContent = texts[index]));
    findElement(".bar", row).style.setProperty("--fraction", fraction);
    return row;
  }

  function updatePanel(candidate) {
    findElement("h3", panel).textContent = candidate.title;
    findElement(".network", panel).textContent = candidate.network;
    findElements(".properties td", panel).forEach((cell, index) => {
      cell.textContent = candidate.properties[index];
    });
    findElement(".stages", panel).replaceChildren(...candidate.stages.map(createStageRow));
    for (const button of findElements("[data-candidate]")) {
      button.setAttribute("aria-pressed", button.dataset.candidate == candidate.id);
    }
    if (commands) {
      findElement("#train-selected").hidden = candidate.is_final;
      for (const name of ["train", "export"]) {
        const option = document.createElement("span");
        option.textContent = `--candidate ${candidate.id}`;
        findElement(`#${name}-selected code`).replaceChildren(`${commands[name]} `, option);
      }
    }
  }

  async function annotatePlot(candidate) {
    const view = findElement("[name=view]:checked").value;
    for (const figure of findElements(".selector .chart")) figure.hidden = figure.id !== view;
    const plot = await getPlot(view);
    if (!plotsWithClickHandler.has(plot)) {
      plotsWithClickHandler.add(plot);
      plot.on("plotly_click", ({ points }) => selectById(points[0].customdata));
    }
    // On a log axis, an annotation's coordinate is the value's logarithm.
    const [x, y] = [plot.layout.xaxis, plot.layout.yaxis].map(({ type }, axisIndex) =>
      (type === "log" ? Math.log10 : Number)(candidate.positions[view][axisIndex]),
    );
    const isInUpperHalf = y > (plot.layout.yaxis.range[0] + plot.layout.yaxis.range[1]) / 2;
    const label = { text: `<b>${candidate.id}</b>`, bgcolor: "white", bordercolor: "#1b2430" };
    const arrow = { ax: 0, ay: isInUpperHalf ? 40 : -40, standoff: 8, arrowwidth: 1.5, borderpad: 3 };
    await Plotly.relayout(plot, { annotations: [{ x, y, ...label, ...arrow }] });
  }

  function selectByIndex(index) {
    if (!candidates[index]) return;
    dropdown.selectedIndex = index;
    updatePanel(candidates[index]);
    if (candidates.length > 1) return annotatePlot(candidates[index]);
  }

  const selectById = (id) => selectByIndex(candidates.findIndex((candidate) => candidate.id == id));
  dropdown.onchange = () => selectByIndex(dropdown.selectedIndex);
  findElement("#faster").onclick = () => selectByIndex(dropdown.selectedIndex - 1);
  findElement("#slower").onclick = () => selectByIndex(dropdown.selectedIndex + 1);
  findElement("#candidates").onchange = async ({ target }) => {
    if (target.name !== "view") return;
    await dropdown.onchange();
    // The window may have been resized while this view was hidden.
    Plotly.Plots.resize(findElement(".selector .chart:not([hidden]) .plot"));
  };
  for (const button of findElements("[data-candidate]")) {
    button.onclick = () => {
      selectById(button.dataset.candidate);
      panel.scrollIntoView({ block: "nearest" });
    };
  }
  await selectById(contents.initial_id ?? candidates[0].id);
}
