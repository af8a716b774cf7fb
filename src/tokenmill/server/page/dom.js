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

/** Keeps the children that have not changed, and so a selection or the focus within them. */
export function patch(parent, children) {
  const old = [...parent.children];
  children.forEach((child, at) => {
    if (!old[at]) parent.append(child);
    else if (!old[at].isEqualNode(child)) old[at].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}
