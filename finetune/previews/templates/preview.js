const search = document.getElementById("search");
const cards = [...document.querySelectorAll(".example")];
const chosenGroup = () => document.querySelector("[name=group]:checked").value;

// A phrase runs over several tokens, so it is looked for in their joined text.
function markTokens(card, pattern) {
  const tokens = [...card.querySelectorAll("[data-ids]")];
  const text = tokens.map((token) => token.textContent).join("");
  const matched = new Uint8Array(text.length);
  for (const match of pattern ? text.matchAll(pattern) : []) matched.fill(1, match.index, match.index + match[0].length);
  let start = 0;
  for (const token of tokens) {
    const end = start + token.textContent.length;
    token.classList.toggle("hit", matched.subarray(start, end).includes(1));
    start = end;
  }
  return matched.includes(1);
}

function filter() {
  const escaped = search.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/ /g, "\\s");
  const pattern = escaped ? new RegExp(escaped, "giu") : null;
  const group = chosenGroup();
  for (const card of cards) {
    const matches = markTokens(card, pattern) || !pattern || card.querySelector("header").textContent.search(pattern) >= 0;
    card.hidden = !matches || (group !== "" && !card.dataset.groups.split(",").includes(group));
  }
  const shown = cards.filter((card) => !card.hidden).length;
  document.getElementById("shown").textContent = shown === cards.length ? "" : `${shown} of the ${cards.length} examples on this page`;
}

document.getElementById("controls").addEventListener("input", filter);

// A link must reach its example even when the filter hides it.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#example-']");
  if (link && document.querySelector(link.getAttribute("href")).hidden) {
    search.value = "";
    document.querySelector("[name=group]").checked = true;
    filter();
  }
});
