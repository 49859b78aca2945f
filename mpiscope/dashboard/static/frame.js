// Points the frame at the first address that reaches the dashboard: direct, or Jupyter's proxy.
// This runs as the empty frame's onload attribute, in which a bare `URL` is the document's address.
this.onload = null
const frame = this
const [link, advice] = ["a", "[role=alert]"].map((part) => frame.parentNode.querySelector(part))
const direct = new window.URL(link.href)
const routes = [{url: direct.href, mode: "no-cors"}]

const jupyter = frame.ownerDocument.getElementById("jupyter-config-data")
const base = jupyter ? JSON.parse(jupyter.textContent).baseUrl : frame.ownerDocument.body.dataset.baseUrl
if (base) {
  routes.push({url: `${base}proxy/${direct.port}${direct.pathname}`, mode: "cors"})
  // A Jupyter on loopback is most often on this very machine. Any other is not.
  if (!["localhost", "127.0.0.1", "[::1]"].includes(window.location.hostname)) routes.reverse()
}

// The dashboard tells its view and filter, which a reloaded notebook opens it with again.
const key = `mpiscope ${direct.pathname}`
window.addEventListener("message", ({source, data}) => {
  if (source !== frame.contentWindow || typeof data?.query !== "string") return
  link.search = data.query
  window.sessionStorage.setItem(key, link.search)
})

function lastQuery() {
  try {
    return window.sessionStorage.getItem(key) ?? ""
  } catch {
    // A sandboxed output has no storage.
    return ""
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
  let reachable
  for (const route of routes) {
    if (!reachable && await isReachable(route)) reachable = route.url
  }
  if (reachable) frame.src = link.href = reachable + lastQuery()
  frame.style.display = reachable ? "" : "none"
  advice.hidden = Boolean(reachable)
}

advice.querySelector("button").onclick = connect
connect()
