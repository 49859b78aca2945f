// The server holds a request until it has news, so the next one can follow at once.
const IN_SIGHT_MS = 10
const AT_REST_MS = 2000
// Longer than the server holds one, in case a request or its answer has been lost.
const AGAIN_MS = 6000
const PATIENCE_MS = 12000

export function render({model, view}) {
  const notice = document.createElement("div")
  notice.className = "notice bad unanswered"
  notice.hidden = true
  notice.setAttribute("role", "alert")
  notice.textContent =
    "The dashboard's server does not answer, so this page stands still. " +
    "If the run is over, mpiscope.open(path) or mpiscope view shows its recording."

  let connected = true
  let inSight = true
  // How often it has asked since the last answer.
  let asked = 0
  let timer

  function send() {
    clearTimeout(timer)
    if (document.hidden) {
      asked = 0
      return
    }
    if (asked++ * AGAIN_MS >= PATIENCE_MS) notice.hidden = false
    timer = setTimeout(send, AGAIN_MS)
    // Bokeh reports an error for each message that it cannot send.
    if (connected) model.send_msg({})
  }

  function ask() {
    if (asked === 0) send()
  }

  model.on("msg:custom", ({live}) => {
    clearTimeout(timer)
    asked = 0
    notice.hidden = true
    timer = setTimeout(ask, live && inSight ? IN_SIGHT_MS : AT_REST_MS)
  })
  view.model.document.on_event("connection_lost", () => connected = false)
  document.addEventListener("visibilitychange", ask)
  // In a notebook, this tells whether the frame has been scrolled away.
  new IntersectionObserver((entries) => {
    inSight = entries.at(-1).isIntersecting
    ask()
  }).observe(document.documentElement)
  return notice
}
