// Every element is made here. A string child becomes a text node, so it is never read as markup.

export const byId = (id) => document.getElementById(id);

/** `name` is a tag and its classes, such as "p.note". Children that are false or empty are left out. */
export function element(name, properties = {}, children = []) {
  const [tag, ...classes] = name.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  if (classes.length) node.className = classes.join(" ");
  for (const child of [children].flat()) if (child) node.append(child);
  return node;
}

export function quietButton(label, onclick, properties = {}) {
  return element("button.quiet", { type: "button", onclick, ...properties }, label);
}

/** Of an attachment's data URL: "image", "video" or "audio". */
export const kindOf = (src) => src.slice("data:".length, src.indexOf("/"));

export function preview(src, properties) {
  return element(kindOf(src) === "image" ? "img" : kindOf(src), { src, ...properties });
}

/** The data URLs of the attachments that a node shows. */
export const sourcesIn = (node) => [...node.querySelectorAll("[src]")].map(({ src }) => src);

/** An attachment that goes when it is pressed. */
export function thumbnail(src, onRemoved) {
  const shown = [preview(src, { alt: "" }), kindOf(src) === "audio" && "Recording"];
  const button = element("button", { type: "button", ariaLabel: `Remove ${kindOf(src)}` }, shown);
  button.onclick = () => {
    button.remove();
    onRemoved();
  };
  return button;
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Enter, except on a phone, which has no Shift+Enter to start a line. */
export const isSendKey = (event) =>
  event.key === "Enter" && !event.shiftKey && !event.isComposing && !isTouch();

/** Changes as few nodes as it can, so that a click, a selection or the focus outlives the change. */
export function patch(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, at) => (old[at] ? update(old[at], child) : parent.append(child)));
  old.slice(children.length).forEach((child) => child.remove());
}

function update(old, node) {
  if (old.isEqualNode(node)) return;
  if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
    old.appendData(node.data.slice(old.length));
  } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
    old.replaceWith(node);
  } else if (old.localName !== "button") {
    // A button's label is its own, such as "Copied".
    patch(old, [...node.childNodes]);
  }
}
