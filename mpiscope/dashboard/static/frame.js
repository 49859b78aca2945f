// Points the frame at the first address that reaches the dashboard: direct, or Jupyter's proxy.
// This runs as the empty frame's onload attribute, in which a bare `URL` is the document's address.
this.onload = null
const frame = this
const [link, advice, loading] = ["a", "[role=alert]", "[role=status]"].map((part) => frame.parentNode.querySelector(part))
const direct = new window.URL(link.href)
const routes = [{url: direct.origin + direct.pathname, mode: "no-cors"}]

const jupyter = frame.ownerDocument.getElementById("jupyter-config-data")
const base = jupyter ? JSON.parse(jupyter.textContent).baseUrl : frame.ownerDocument.body.dataset.baseUrl
if (base) {
  routes.push({url: `${base}proxy/${direct.port}${direct.pathname}`, mode: "cors"})
  // A Jupyter on loopback is most often on this very machine. Any other is not.
  if (!["localhost", "127.0.0.1", "[::1]"].includes(window.location.hostname)) routes.reverse()
}

// The dashboard tells its view and filter, which a reloaded notebook opens it with again.
// A page of one view also tells its height.
const key = `mpiscope ${direct.pathname}${direct.search}`
window.addEventListener("message", ({source, data}) => {
  if (source !== frame.contentWindow) return
  if (typeof data?.height === "number") {
    frame.style.height = `${data.height + frame.offsetHeight - frame.clientHeight}px`
  }
  if (typeof data?.query !== "string") return
  loading.hidden = true
  const query = new URLSearchParams(data.query)
  // Only a theme other than the notebook's is the user's choice.
  if (query.get("theme") === notebookTheme(frame.ownerDocument)) query.delete("theme")
  link.search = query
  window.sessionStorage.setItem(key, link.search)
})

const themeWatch = watchNotebookTheme(frame.ownerDocument, () => {
  if (!frame.isConnected) themeWatch.disconnect()
  frame.contentWindow?.postMessage({theme: notebookTheme(frame.ownerDocument)}, "*")
})

function lastQuery() {
  try {
    return window.sessionStorage.getItem(key) ?? direct.search
  } catch {
    // A sandboxed output has no storage.
    return direct.search
  }
}

async function isReachable({url, mode}) {
  try {
    const reply = await fetch(`${url}static/js/bokeh.min.js`, {method: "HEAD", mode, cache: "no-store"})
    return reply.ok || reply.type === "opaque"
  } catch {
    return false
  }
}

async function connect() {
  loading.hidden = false
  let reachable
  for (const route of routes) {
    if (!reachable && await isReachable(route)) reachable = route.url
  }
  if (reachable) {
    link.href = reachable + lastQuery()
    const address = new window.URL(link.href)
    const theme = address.searchParams.get("theme") ?? notebookTheme(frame.ownerDocument)
    if (theme) address.searchParams.set("theme", theme)
    frame.src = address
  }
  loading.hidden = !reachable
  frame.style.display = reachable ? "" : "none"
  advice.hidden = Boolean(reachable)
}

advice.querySelector("button").onclick = connect
connect()
