const EDGE_WIDTH = 13;
const LINE_GAP = 0.5;
const FRAME_INTERVAL_MS = 300;

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const getStateName = (state) => (state < 2 ? "AB"[state] : String(state - 1));

// Returns each state's [x, y], from left to right. On an ellipse, no edge passes through a node.
function computeStatePositions(stateCount) {
  return Array.from({ length: stateCount }, (_, state) => {
    const angle = ((2 * Math.floor(state / 2) + 1) * Math.PI) / stateCount;
    return [100 - 88 * Math.cos(angle), 85 + (state % 2 ? 70 : -70) * Math.sin(angle)];
  });
}

// Returns a cell's SVG element, and a function that sets its line widths from a mixture.
function createCellGraph({ edges, ops, colors }) {
  const positions = computeStatePositions(edges.at(-1)[0] + 1);
  const edgeGroups = edges.map(([node, source]) => {
    const [[x, y], [endX, endY]] = [positions[source], positions[node]];
    const length = Math.hypot(endX - x, endY - y);
    const degrees = (Math.atan2(endY - y, endX - x) * 180) / Math.PI;
    const lines = ops.map((_, opIndex) => createSvgElement("line", { x2: length, stroke: colors[opIndex] }));
    return createSvgElement("g", { transform: `translate(${x} ${y}) rotate(${degrees})` }, ...lines);
  });
  const nodes = positions.flatMap(([x, y], state) => [
    createSvgElement("circle", { cx: x, cy: y, r: 11, class: state < 2 ? "input" : "" }),
    createSvgElement("text", { x, y }, getStateName(state)),
  ]);

  function setMixture(mixture) {
    mixture.forEach((weights, edgeIndex) => {
      const activeOpCount = weights.filter((weight) => weight !== null).length;
      let offset = -(EDGE_WIDTH + LINE_GAP * (activeOpCount - 1)) / 2;
      weights.forEach((weight, opIndex) => {
        const { style } = edgeGroups[edgeIndex].children[opIndex];
        const width = EDGE_WIDTH * (weight ?? 0);
        style.strokeWidth = width;
        style.transform = `translateY(${offset + width / 2}px)`;
        offset += weight === null ? 0 : width + LINE_GAP;
      });
    });
  }
  const svg = createSvgElement("svg", { viewBox: "0 0 200 170", "aria-hidden": true }, ...edgeGroups, ...nodes);
  return { svg, setMixture };
}

function createWeightRow(weights, [node, source]) {
  const row = document.createElement("tr");
  row.appendChild(document.createElement("th")).append(`${getStateName(source)} → ${getStateName(node)}`);
  const [largest, secondLargest] = [...weights].sort((a, b) => b - a);
  for (const weight of weights) {
    const cell = row.insertCell();
    cell.textContent = weight === null ? "–" : Math.round(100 * weight);
    if (weight === null) cell.className = "empty";
    else if (weight === largest && largest > secondLargest) cell.className = "largest";
  }
  return row;
}

async function initializeReplay(replay) {
  const { frames, edges } = replay;
  const [scrubber, playButton, grid] = ["#scrubber", "#play", "#cells"].map((id) => findElement(id));
  const detailGraph = createCellGraph(replay);
  const thumbnails = new Map();
  const timeline = await getPlot("timeline");
  let selectedId = frames[0].cells[0].id;
  let timer = null;
  findElement("#cell .graph").append(detailGraph.svg);

  function getThumbnail(id) {
    if (!thumbnails.has(id)) {
      const [button, graph] = [document.createElement("button"), createCellGraph(replay)];
      button.append(graph.svg, document.createElement("span"));
      button.onclick = () => {
        selectedId = id;
        renderFrame();
        findElement("#cell").scrollIntoView({ block: "nearest" });
      };
      thumbnails.set(id, { button, graph });
    }
    return thumbnails.get(id);
  }

  function renderFrame() {
    const { epoch, title, description, cells, mixtures } = frames[scrubber.valueAsNumber];
    const selectedCell = cells.find((cell) => cell.id === selectedId) ?? cells[0];
    findElement("#frame-title").textContent = `${title}.`;
    findElement("#frame-description").textContent = description;
    scrubber.setAttribute("aria-valuetext", `${title}. ${description}`);
    for (const [id, { button }] of thumbnails) {
      if (!cells.some((cell) => cell.id === id)) button.remove();
    }
    cells.forEach((cell, index) => {
      const { button, graph } = getThumbnail(cell.id);
      const name = `Cell ${index + 1}${cell.reduces ? ", reduction" : ""}${cell.is_fading_in ? ", new" : ""}`;
      button.lastChild.textContent = name;
      button.className = cell.is_fading_in ? "new" : "";
      button.setAttribute("aria-pressed", cell === selectedCell);
      graph.setMixture(mixtures[cell.table]);
      // Reinserting a button that is already at its index would remove its keyboard focus.
      if (grid.children[index] !== button) grid.insertBefore(button, grid.children[index] ?? null);
      if (cell === selectedCell) findElement("#cell h3").textContent = name;
    });
    const mixture = mixtures[selectedCell.table];
    detailGraph.setMixture(mixture);
    const rows = mixture.map((weights, edgeIndex) => createWeightRow(weights, edges[edgeIndex]));
    findElement("#cell tbody").replaceChildren(...rows);
    Plotly.relayout(timeline, { "shapes[0].x0": epoch, "shapes[0].x1": epoch });
  }

  function setPlaying(isPlaying) {
    clearInterval(timer);
    timer = isPlaying ? setInterval(advanceFrame, FRAME_INTERVAL_MS) : null;
    playButton.textContent = isPlaying ? "Pause" : "Play";
  }

  function advanceFrame() {
    scrubber.valueAsNumber = (scrubber.valueAsNumber + 1) % frames.length;
    renderFrame();
    if (scrubber.value === scrubber.max) setPlaying(false);
  }

  playButton.onclick = () => setPlaying(timer === null);
  scrubber.oninput = () => {
    setPlaying(false);
    renderFrame();
  };
  timeline.on("plotly_click", ({ points }) => {
    scrubber.value = frames.findIndex((frame) => frame.epoch === points[0].x);
    scrubber.oninput();
  });
  const [x0, x1] = [frames[0].epoch, frames[0].epoch];
  const cursor = { type: "line", x0, x1, y0: 0, y1: 1, yref: "paper", line: { width: 2 } };
  await Plotly.relayout(timeline, { shapes: [cursor] });
  renderFrame();
}
