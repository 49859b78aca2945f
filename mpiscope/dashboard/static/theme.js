// Gives a page with no server the theme that its address names, or else the browser's.
const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"
document.documentElement.dataset.theme = new URLSearchParams(location.search).get("theme") ?? preferred
