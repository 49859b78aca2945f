// Draws a part of the page as plain SVG, which editors and LaTeX's converters read too.
// Bokeh exports its own plots. Titles, legends and flame graphs are HTML, and become boxes and text
// at the places where the browser has laid them out.

const CONTROLS = ".save, .toolbar, .button-group, .menu, .actions, style, link"
const CSS_COLOR = /(?:rgba?|color)\([^)]*\)/g
// What XML cannot hold, even escaped. A user's text may have it.
const NOT_XML = /[^\t\n\r\x20-\ud7ff\ue000-\ufffd\u{10000}-\u{10ffff}]/gu

function toSvg(picture) {
  const {x, y, width, height} = picture.getBoundingClientRect()
  const svg = svgElement(null, "svg", {width, height, viewBox: `${x} ${y} ${width} ${height}`})
  drawElement(svg, picture)
  return new XMLSerializer().serializeToString(svg).replace(NOT_XML, "\ufffd")
}

function svgElement(parent, name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name)
  parent?.append(element)
  return setAttributes(element, attributes)
}

function setAttributes(element, attributes) {
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value)
  return element
}

function newId(parent) {
  const root = parent.ownerSVGElement ?? parent
  root.ids = (root.ids ?? 0) + 1
  return `part-${root.ids}`
}

// The attributes for a computed colour, whose forms of CSS only browsers know.
function svgPaint(color, name = "fill", opacity = "fill-opacity") {
  const [red, green, blue, alpha = 1] = color.match(/[\d.]+(?:e-\d+)?/g).map(Number)
  const bytes = [red, green, blue].map((part) => Math.round(color.startsWith("color") ? part * 255 : part))
  return {[name]: `rgb(${bytes})`, [opacity]: alpha}
}

function drawElement(parent, element) {
  const style = getComputedStyle(element)
  if (element.matches(CONTROLS) || (style.display !== "contents" && !element.checkVisibility())) return
  const {x, y, width, height} = element.getBoundingClientRect()
  const box = {x, y, width, height}
  if (element instanceof SVGSVGElement) {
    const font = {"font-family": style.fontFamily, "font-size": style.fontSize}
    return parent.append(setAttributes(element.cloneNode(true), {...box, ...font, ...svgPaint(style.color)}))
  }
  if (element.matches(".bk-Figure")) {
    const view = Bokeh.index.query_one((each) => each.el === element)
    const plot = view.export("svg").ctx.get_svg()
    // A matrix has one pixel for each cell.
    for (const image of plot.querySelectorAll("image")) {
      image.setAttribute("image-rendering", "optimizeSpeed")
      image.style.imageRendering = "pixelated"
    }
    return parent.append(setAttributes(plot, box))
  }
  drawBackground(parent, style, box, element)
  if (style.overflowX === "hidden" && element.scrollWidth > element.clientWidth) {
    const clip = svgElement(parent, "clipPath", {id: newId(parent)})
    svgElement(clip, "rect", box)
    parent = svgElement(parent, "g", {"clip-path": `url(#${clip.id})`})
  }
  for (const node of (element.shadowRoot ?? element).childNodes) {
    if (node instanceof Element) drawElement(parent, node)
    else if (node instanceof Text) drawText(parent, node, style)
  }
}

function drawBackground(parent, style, box, element) {
  let fill = svgPaint(style.backgroundColor)
  if (style.backgroundImage.includes("linear-gradient")) {
    fill = {fill: `url(#${addGradient(parent, style.backgroundImage).id})`}
  }
  if (fill["fill-opacity"] === 0) return
  // A border is left blank, which keeps the boxes of a flame graph apart.
  const gap = element.matches(".picture") ? 0 : parseFloat(style.borderRightWidth)
  const [width, height] = [box.width, box.height].map((side) => Math.max(side - gap, 0))
  svgElement(parent, "rect", {...box, width, height, ...fill})
}

// A legend has two kinds: a scale from left to right, and the stripes of `palette.hatched`.
function addGradient(parent, css) {
  const colors = css.match(CSS_COLOR)
  const gradient = svgElement(parent, "linearGradient", {id: newId(parent)})
  let stops = colors.map((color, index) => [index / (colors.length - 1), color])
  if (css.startsWith("repeating")) {
    const angle = Number(css.match(/(-?\d+)deg/)?.[1] ?? 180) * Math.PI / 180
    const [x2, y2] = [4 * Math.sin(angle), -4 * Math.cos(angle)]
    setAttributes(gradient, {gradientUnits: "userSpaceOnUse", spreadMethod: "repeat", x2, y2})
    stops = [[0.5, colors[0]], [0.5, colors.at(-1)]]
  }
  for (const [offset, color] of stops) {
    svgElement(gradient, "stop", {offset, ...svgPaint(color, "stop-color", "stop-opacity")})
  }
  return gradient
}

function drawText(parent, node, style) {
  const range = new Range()
  const lines = []
  for (const {0: letter, index} of node.data.matchAll(/./gsu)) {
    range.setStart(node, index)
    range.setEnd(node, index + letter.length)
    const {x, y, width, height} = range.getBoundingClientRect()
    if (width === 0) continue
    if (lines.length === 0 || y > lines.at(-1).y + height / 2) lines.push({x, y, height, text: ""})
    lines.at(-1).text += letter
    lines.at(-1).right = x + width
  }
  const font = {"font-family": style.fontFamily, "font-size": style.fontSize, "font-weight": style.fontWeight}
  for (const {x, y, right, height, text} of lines) {
    // The reader may lack the page's font, and a wider one would run into the next label.
    const fitted = {textLength: right - x, lengthAdjust: "spacingAndGlyphs"}
    // The baseline lies at four fifths of a line in common fonts.
    const line = svgElement(parent, "text", {x, y: y + 0.8 * height, ...fitted, ...font, ...svgPaint(style.color)})
    line.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve")
    line.textContent = text
  }
}

