// The server holds a request until it has news, so the next one can follow at once.
const IN_SIGHT_MS = 10
const AT_REST_MS = 2000
const PATIENCE_MS = 12000

export function render({model}) {
  const notice = document.createElement("div")
  notice.className = "notice bad unanswered"
  notice.hidden = true
  notice.setAttribute("role", "alert")
  notice.textContent =
    "The dashboard's server does not answer, so this page stands still. " +
    "If the run is over, mpiscope.open(path) or mpiscope view shows its recording."

  let inSight = true
  let waiting = false
  let timer

  function ask() {
    if (waiting || document.hidden) return
    clearTimeout(timer)
    waiting = true
    timer = setTimeout(() => {
      notice.hidden = false
      waiting = false
    }, PATIENCE_MS)
    model.send_msg({})
  }

  model.on("msg:custom", ({live}) => {
    clearTimeout(timer)
    waiting = false
    notice.hidden = true
    timer = setTimeout(ask, live && inSight ? IN_SIGHT_MS : AT_REST_MS)
  })
  document.addEventListener("visibilitychange", ask)
  // In a notebook, this tells whether the frame has been scrolled away.
  new IntersectionObserver((entries) => {
    inSight = entries.at(-1).isIntersecting
    ask()
  }).observe(document.documentElement)
  return notice
}
