// One tooltip for the page: a token's ids, or any element's data-tip.
const tip = document.getElementById("tip");
document.addEventListener("pointerover", (event) => {
  const target = event.target.closest("[data-ids], [data-tip]");
  tip.hidden = !target;
  if (!target) return;
  const { ids, tip: text } = target.dataset;
  tip.textContent = text ?? `${ids.includes(" ") ? "ids" : "id"} ${ids} · ${target.closest(".trained") ? "trained" : "no loss"}`;
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(event.clientX - tip.offsetWidth / 2, room))}px`;
  tip.style.top = `${Math.max(8, event.clientY - tip.offsetHeight - 16)}px`;
});
document.addEventListener("scroll", () => (tip.hidden = true));
