// The theme of the JupyterLab or Jupyter Notebook whose document this is. Undefined for any other.
function notebookTheme({body}) {
  return {true: "light", false: "dark"}[body?.dataset.jpThemeLight]
}

// Calls `onChange` whenever that theme may have changed, until the result is disconnected.
function watchNotebookTheme({body}, onChange) {
  const observer = new MutationObserver(onChange)
  observer.observe(body, {attributeFilter: ["data-jp-theme-light"]})
  return observer
}

