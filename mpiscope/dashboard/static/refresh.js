// Requests refreshes from the server, one at a time, and says so if it has ended or does not answer.
// It also keeps the page's address up to date, and hears when a notebook's theme changes.

// The server holds a request until there is something new, so the next one can follow at once.
const LIVE_DELAY_MS = 10
// For a finished run, or a page that is scrolled out of sight.
const IDLE_DELAY_MS = 2000
// Longer than the server holds one, in case a request or its answer has been lost.
const REPEAT_MS = 6000
const NOTICE_AFTER_MS = 12000
// These are also data, and stay readable when they no longer work.
const NEVER_DIMMED = ".pick, .chip, [aria-selected=true], select, input"

function disableControls(root) {
  for (const element of root.querySelectorAll("*")) {
    if (element.shadowRoot !== null) disableControls(element.shadowRoot)
    // Saving a figure needs no server.
    if (!element.matches("button:not([data-save]), select, input")) continue
    element.disabled = true
    element.style.cursor = "default"
    if (!element.matches(NEVER_DIMMED)) element.style.opacity = 0.4
  }
}

function keepAddress(query) {
  if (!query) return
  history.replaceState(null, "", `?${query}`)
  // A notebook makes its frame anew when it is reloaded, so frame.js has to know.
  if (parent !== window) parent.postMessage({query}, "*")
}

export function render({model, view}) {
  const notice = document.createElement("div")
  notice.hidden = true

  let connected = true
  let inSight = true
  // Requests sent since the last answer.
  let unanswered = 0
  let timer

  // `why` is null while the page is refreshed. style.css then shows what speaks of the present.
  function standStill(why) {
    const {style} = document.documentElement
    style.setProperty("--if-refreshed", why === null ? "" : "none")
    style.setProperty("--if-still", why === null ? "" : "inline-block")
    notice.hidden = why === null
    notice.className = `notice still ${model.closing ? "accent" : "bad"}`
    notice.setAttribute("role", model.closing ? "status" : "alert")
    notice.innerHTML = why === null ? "" : `${why}, so this page stands still. ${model.advice}`
  }

  function send() {
    clearTimeout(timer)
    if (document.hidden || !connected || model.closing) {
      unanswered = 0
      return
    }
    if (unanswered++ * REPEAT_MS >= NOTICE_AFTER_MS) standStill("The dashboard's server does not answer")
    timer = setTimeout(send, REPEAT_MS)
    model.send_msg({})
  }

  function request() {
    if (unanswered === 0) send()
  }

  model.on("msg:custom", ({live}) => {
    clearTimeout(timer)
    unanswered = 0
    if (!notice.hidden) standStill(null)
    timer = setTimeout(request, live && inSight ? LIVE_DELAY_MS : IDLE_DELAY_MS)
  })
  model.on("closing", () => model.send_msg({closed: true}))
  model.on("query", () => keepAddress(model.query))
  keepAddress(model.query)
  view.model.document.on_event("connection_lost", () => {
    connected = false
    standStill(model.closing ? "The dashboard has closed" : "The dashboard's server does not answer")
    disableControls(document)
  })
  addEventListener("message", ({source, data}) => {
    if (source === parent && ["light", "dark"].includes(data?.theme)) model.notebook_theme = data.theme
  })
  document.addEventListener("visibilitychange", request)
  // In a notebook, this tells whether the frame has been scrolled away.
  new IntersectionObserver((entries) => {
    inSight = entries.at(-1).isIntersecting
    request()
  }).observe(document.documentElement)
  return notice
}
