// Shows the markup of an Html component, and sends its clicks and choices to the server.

// The key by which an old node is matched with a new one. A table row takes that of its first
// descendant that has one.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName
  const part = node.nodeName === "TR" ? node.querySelector("[data-key], [data-pick]") : null
  return `${node.nodeName} ${node.classList[0]} ${(part ?? node).dataset.key ?? part?.dataset.pick}`
}

// Makes the children of `shown` equal to those of `wanted`, touching only what differs.
function patch(shown, wanted) {
  const unmatched = new Map()
  for (const old of shown.childNodes) {
    const key = identity(old)
    if (!unmatched.has(key)) unmatched.set(key, [])
    unmatched.get(key).push(old)
  }
  const nodes = [...wanted.childNodes].map((node) => {
    const old = unmatched.get(identity(node))?.shift()
    if (old === undefined) return node
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue
    } else if (!old.isEqualNode(node)) {
      copyAttributes(old, node)
      patch(old, node)
    }
    return old
  })
  for (const old of [...unmatched.values()].flat()) old.remove()
  nodes.forEach((node, index) => {
    const there = shown.childNodes[index] ?? null
    if (there !== node) shown.insertBefore(node, there)
  })
}

function copyAttributes(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    // `open` is the user's choice, on a <details>.
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name)
  }
  for (const {name, value} of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value)
  }
}

export function render({model}) {
  const root = document.createElement("div")
  const template = document.createElement("template")
  let pressed = false
  let serial
  let revealed

  function update() {
    // What is under a pressed pointer stays there, so a click hits what the user saw.
    if (pressed) return
    const focused = root.getRootNode().activeElement
    const chosen = root.querySelector("select")?.value
    template.innerHTML = model.markup
    patch(root, template.content)
    const menu = root.querySelector("select")
    if (menu !== null) {
      menu.value = serial === menu.dataset.serial ? chosen : menu.dataset.value
      serial = menu.dataset.serial
    }
    // A new value of `data-reveal` brings its element into sight, once that has been laid out.
    const shown = root.querySelector("[data-reveal]")
    if (shown !== null && shown.dataset.reveal !== revealed) {
      revealed = shown.dataset.reveal
      requestAnimationFrame(() => shown.scrollIntoView({block: "nearest"}))
    }
    // An element loses the keyboard focus when its row moves.
    if (root.contains(focused) && root.getRootNode().activeElement !== focused) {
      focused.focus({preventScroll: true})
    }
  }

  function release() {
    if (!pressed) return
    pressed = false
    setTimeout(update)
  }

  root.className = "content"
  root.addEventListener("pointerdown", (event) => {
    pressed = event.button === 0 && event.target.closest("[data-action]") !== null
  })
  for (const end of ["pointerup", "pointercancel", "pointerleave"]) {
    root.addEventListener(end, release)
  }
  root.addEventListener("click", (event) => {
    const target = event.target.closest("[data-action]")
    if (target !== null) model.send_msg({...target.dataset})
  })
  root.addEventListener("change", (event) => model.send_msg({action: event.target.value}))
  model.on("markup", update)
  update()
  return root
}
