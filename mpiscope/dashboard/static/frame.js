// The body of the empty frame's onload handler, in which a bare `URL` is the document's address.
this.onload = null
const frame = this
const [link, advice] = ["a", "[role=alert]"].map((part) => frame.parentNode.querySelector(part))
const direct = new window.URL(link.href)
const ways = [{url: direct.href, mode: "no-cors"}]

const jupyter = frame.ownerDocument.getElementById("jupyter-config-data")
const base = jupyter ? JSON.parse(jupyter.textContent).baseUrl : frame.ownerDocument.body.dataset.baseUrl
if (base) {
  ways.push({url: `${base}proxy/${direct.port}${direct.pathname}`, mode: "cors"})
  // A Jupyter on loopback is most often on this very machine. Any other is not.
  if (!["localhost", "127.0.0.1", "[::1]"].includes(window.location.hostname)) ways.reverse()
}

async function answers({url, mode}) {
  try {
    const reply = await fetch(`${url}static/js/bokeh.min.js`, {method: "HEAD", mode, cache: "no-store"})
    return reply.ok || reply.type === "opaque"
  } catch {
    return false
  }
}

async function connect() {
  let open
  for (const way of ways) {
    if (!open && await answers(way)) open = way.url
  }
  if (open) frame.src = link.href = open
  frame.style.display = open ? "" : "none"
  advice.hidden = Boolean(open)
}

advice.querySelector("button").onclick = connect
connect()
