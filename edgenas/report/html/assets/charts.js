const contents = JSON.parse(document.getElementById("contents").textContent);
const findElement = (selector, root = document) => root.querySelector(selector);
const findElements = (selector, root = document) => [...root.querySelectorAll(selector)];
const plotPromises = new Map();

// Plotly styles markers one by one, which takes seconds for thousands. A shape is one SVG path,
// whose zero-length strokes render as dots. The trace remains for the legend, hovering and clicks.
function convertMarkersToShapes({ name, x, y, marker }) {
  const path = x.map((_, index) => `M${x[index]},${y[index]}Z`).join("");
  const createDots = (color, width) => ({ path, legendgroup: name, layer: "between", line: { color, width } });
  const shapes = [createDots(marker.color, marker.size + 1.5)];
  if (marker.symbol === "circle-open") shapes.push(createDots("white", marker.size - 1.5));
  return shapes;
}

// Resolves to the plot element of the figure `id`, which is drawn on the first call.
function getPlot(id) {
  if (!plotPromises.has(id)) {
    const figure = document.getElementById(id);
    const { data, layout } = JSON.parse(findElement("script", figure).textContent);
    // On a touch screen, dragging must scroll the page.
    const dragmode = matchMedia("(pointer: fine)").matches && "zoom";
    const denseTraces = data.filter((trace) => trace.marker?.maxdisplayed);
    const shapes = [...(layout.shapes ?? []), ...denseTraces.flatMap(convertMarkersToShapes)];
    const fullLayout = { ...layout, shapes, dragmode, template: { layout: contents.layout_template } };
    const config = { displayModeBar: false, responsive: true, showTips: false };
    plotPromises.set(id, Plotly.newPlot(findElement(".plot", figure), data, fullLayout, config));
  }
  return plotPromises.get(id);
}
