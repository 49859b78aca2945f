// Gives a page with no server the theme that its address names, or else that of the notebook around
// it, or else the browser's.
const notebook = window.frameElement?.ownerDocument

function wantedTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"
  return new URLSearchParams(location.search).get("theme") ?? (notebook && notebookTheme(notebook)) ?? preferred
}

document.documentElement.dataset.theme = wantedTheme()
if (notebook) {
  // Plots have taken their colours for good, so the page is drawn anew.
  const watch = watchNotebookTheme(notebook, () => {
    if (wantedTheme() !== document.documentElement.dataset.theme) location.reload()
  })
  addEventListener("pagehide", () => watch.disconnect())
}
