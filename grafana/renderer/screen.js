/** What a person would read on the page. This runs in the browser, so it can import nothing. */
export function readScreen() {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const box = (element) => element.getBoundingClientRect();

  function isInside(element, container) {
    const [inner, outer] = [box(element), box(container)];
    return inner.bottom <= outer.bottom + 1 && inner.right <= outer.right + 1;
  }

  function isCutOff(cell) {
    const text = document.createRange();
    text.selectNodeContents(cell);
    return !isInside(text, cell) || box(text).left < box(cell).left - 1;
  }

  function readTable(grid) {
    const visible = (root, role) => all(root, `[role=${role}]`).filter((e) => isInside(e, grid));
    const headings = visible(grid, "columnheader");
    const rows = visible(grid, "row")
      .map((row) => visible(row, "gridcell"))
      .filter((cells) => cells.length);
    return {
      rows: rows.map((cells) =>
        Object.fromEntries(cells.map((cell, i) => [headings[i].innerText, cell.innerText])),
      ),
      links: rows.flat().flatMap((cell) => all(cell, "a").map((a) => a.getAttribute("href"))),
    };
  }

  function readTimeline(lanes) {
    return lanes.map((lane) => ({
      name: lane.querySelector("text").textContent,
      states: all(lane, "rect").map((bar) => bar.dataset.state),
    }));
  }

  function readLegend(icons) {
    const name = (icon) => (icon.closest("td")?.nextSibling ?? icon.closest("li")).innerText.trim();
    return Object.fromEntries(icons.map((icon) => [name(icon), icon.style.background]));
  }

  function readPanel({ key, title, error }) {
    const panel = document.querySelector(`[data-viz-panel-key="${key}"]`);
    const content = panel.querySelector('[data-testid$="panel content"]');
    const grid = content.querySelector("[role=grid]");
    const table = grid ? readTable(grid) : { rows: [], links: [] };
    const words = all(panel, "h2, [role=columnheader], [role=gridcell]");
    return [
      title,
      {
        ...table,
        error,
        cutOff: words.filter(isCutOff).map((each) => each.innerText),
        onScreen: box(panel).bottom <= window.innerHeight,
        text: content.innerText.trim(),
        lanes: readTimeline(all(content, "[data-lane]")),
        legend: readLegend(all(content, "[data-testid=series-icon]")),
      },
    ];
  }

  const { panels, ...rest } = window.renderer.report();
  return { ...rest, panels: Object.fromEntries(panels.map(readPanel)) };
}
