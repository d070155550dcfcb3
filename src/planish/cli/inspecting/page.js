const rows = [...document.querySelectorAll(".listing li")];
const edges = [...document.querySelectorAll("svg path")];
const search = document.querySelector("input");

function choose(row) {
  const number = String(rows.indexOf(row));
  const lit = edges.filter(({ dataset }) => dataset.from === number || dataset.to === number);
  const near = new Set(lit.flatMap(({ dataset }) => [rows[dataset.from], rows[dataset.to]]));
  for (const edge of edges) edge.classList.toggle("lit", lit.includes(edge));
  for (const edge of lit) edge.parentNode.insertBefore(edge, edge.parentNode.querySelector("circle, rect"));
  for (const each of rows) {
    each.classList.toggle("chosen", each === row);
    each.classList.toggle("near", near.has(each));
  }
  document.getElementById("details").replaceChildren(...row.lastChild.cloneNode(true).childNodes);
}

function follow() {
  const row = document.getElementById(location.hash.slice(1));
  if (rows.includes(row)) choose(row);
}

function find() {
  const wanted = search.value.toLowerCase();
  const has = (row) => [1, 2].some((cell) => row.children[cell].textContent.toLowerCase().includes(wanted));
  for (const row of rows) row.classList.toggle("faded", !has(row));
  const found = rows.filter(has);
  document.querySelector("output").textContent = wanted && `${found.length} found; Enter goes to the next`;
  return found;
}

for (const [number, row] of rows.entries()) {
  row.addEventListener("focus", () => choose(row));
  row.addEventListener("click", () => choose(row));
  row.addEventListener("keydown", (event) => {
    const next = rows[number + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
    if (next) {
      event.preventDefault();
      next.focus();
    }
  });
}
search?.addEventListener("input", find);
search?.addEventListener("keydown", ({ key }) => {
  const found = key === "Enter" ? find() : [];
  const next = found[(found.findIndex((row) => row.classList.contains("chosen")) + 1) % found.length];
  if (next) {
    choose(next);
    next.scrollIntoView({ block: "center" });
  }
});
addEventListener("hashchange", follow);
follow();
