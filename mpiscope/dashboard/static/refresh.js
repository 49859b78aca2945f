// Requests refreshes from the server, one at a time, and shows a notice if it does not answer.

// The server holds a request until there is something new, so the next one can follow at once.
const LIVE_DELAY_MS = 10
// For a finished run, or a page that is scrolled out of sight.
const IDLE_DELAY_MS = 2000
// Longer than the server holds one, in case a request or its answer has been lost.
const REPEAT_MS = 6000
const NOTICE_AFTER_MS = 12000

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
  // Requests sent since the last answer.
  let unanswered = 0
  let timer

  function send() {
    clearTimeout(timer)
    if (document.hidden) {
      unanswered = 0
      return
    }
    if (unanswered++ * REPEAT_MS >= NOTICE_AFTER_MS) notice.hidden = false
    timer = setTimeout(send, REPEAT_MS)
    // Bokeh reports an error for each message that it cannot send.
    if (connected) model.send_msg({})
  }

  function request() {
    if (unanswered === 0) send()
  }

  model.on("msg:custom", ({live}) => {
    clearTimeout(timer)
    unanswered = 0
    notice.hidden = true
    timer = setTimeout(request, live && inSight ? LIVE_DELAY_MS : IDLE_DELAY_MS)
  })
  view.model.document.on_event("connection_lost", () => connected = false)
  document.addEventListener("visibilitychange", request)
  // In a notebook, this tells whether the frame has been scrolled away.
  new IntersectionObserver((entries) => {
    inSight = entries.at(-1).isIntersecting
    request()
  }).observe(document.documentElement)
  return notice
}
