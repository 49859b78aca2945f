// Makes the children of `shown` equal to those of `wanted`, touching only what differs.
function morph(shown, wanted) {
  const nodes = [...wanted.childNodes]
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index]
    if (old === undefined) {
      shown.append(node)
    } else if (old.nodeName !== node.nodeName) {
      old.replaceWith(node)
    } else if (node.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue
    } else if (!old.isEqualNode(node)) {
      copyAttributes(old, node)
      morph(old, node)
    }
  })
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove()
}

function copyAttributes(shown, wanted) {
  for (const name of shown.getAttributeNames()) {
    // `open` is the reader's choice, on a <details>.
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name)
  }
  for (const {name, value} of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value)
  }
}

export function render({model}) {
  const root = document.createElement("div")
  const template = document.createElement("template")
  const update = () => {
    template.innerHTML = model.markup
    morph(root, template.content)
  }
  root.className = "content"
  root.addEventListener("click", (event) => {
    const target = event.target.closest("[data-action]")
    if (target !== null) model.send_msg({...target.dataset})
  })
  model.on("markup", update)
  update()
  return root
}
