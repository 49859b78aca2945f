// Saves the picture around a button with `data-save`, as the SVG or PNG file that it names.

// A PNG's pixels for each of the page's, which is enough for print and slides.
const PNG_SCALE = 3

function* descendants(element) {
  for (const child of (element.shadowRoot ?? element).children) {
    yield child
    yield* descendants(child)
  }
}

function wholePicture(picture, text) {
  const note = document.createElement("p")
  note.textContent = text
  note.style.cssText = "margin: 6px 0 0; font: 12px/1.4 Helvetica, Arial, sans-serif; overflow-wrap: anywhere"
  // The note is laid out with the picture, and what scrolls is shown whole. Both are undone before the
  // browser paints.
  const scrolled = [...descendants(picture)].filter((part) => part.matches(".scroll"))
  const tops = scrolled.map((part) => part.scrollTop)
  for (const part of scrolled) part.style.maxHeight = "none"
  if (text) (picture.shadowRoot ?? picture).append(note)
  try {
    return toSvg(picture)
  } finally {
    note.remove()
    scrolled.forEach((part, index) => {
      part.removeAttribute("style")
      part.scrollTop = tops[index]
    })
  }
}

async function toPng(svg) {
  const image = new Image()
  image.src = URL.createObjectURL(svg)
  await image.decode()
  URL.revokeObjectURL(image.src)
  const canvas = new OffscreenCanvas(image.width * PNG_SCALE, image.height * PNG_SCALE)
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height)
  return canvas.convertToBlob()
}

document.addEventListener("click", async (event) => {
  const [button, ...around] = event.composedPath()
  const name = button.dataset?.save
  if (name === undefined) return
  try {
    const picture = around.find((node) => node.classList?.contains("picture"))
    const svg = new Blob([wholePicture(picture, button.parentNode.dataset.note)], {type: "image/svg+xml"})
    const link = document.createElement("a")
    link.download = name
    link.href = URL.createObjectURL(name.endsWith(".png") ? await toPng(svg) : svg)
    link.click()
    // Some browsers read it only once the user has chosen a folder.
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000)
  } catch (error) {
    alert(`The figure could not be saved: ${error.message}`)
    throw error
  }
})
