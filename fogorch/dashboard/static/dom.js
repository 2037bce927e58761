// Views describe the page with `h`, and `patch` changes only what differs, so focus, scrolling and selections
// outlive an update. Strings become text nodes and attribute values, and are never parsed as markup.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** `h("td.number", {title}, ...children)`. A child that is false or missing is left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const props = { ...given, class: [...classes, given.class].filter(Boolean).join(" ") || null };
  const children = rest.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return { tag: tag || "div", props, children };
}

/** A child with a `key` keeps its element when its neighbours come and go. */
export function patch(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [described.get(node)?.id, node]));
  const counts = new Map();
  const nodes = children.map((child) => {
    const kind = child.tag ? `${child.tag} ${child.props.key ?? ""}` : "";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const id = `${kind} ${counts.get(kind)}`;
    const node = old.get(id) ?? create(parent, child);
    old.delete(id);
    update(node, child, id);
    return node;
  });
  old.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  return document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
}

function update(node, child, id) {
  const before = described.get(node)?.props ?? {};
  described.set(node, { id, props: child.props });
  if (!child.tag) {
    if (node.data !== String(child)) node.data = child;
    return;
  }
  patch(node, child.children);
  for (const name of Object.keys({ ...before, ...child.props })) {
    if (name !== "key" && before[name] !== child.props[name]) set(node, name, child.props[name]);
  }
}

function set(element, name, value) {
  if (name.startsWith("on")) element[name] = value ?? null;
  else if (name === "value" && element.localName !== "option") element.value = value ?? "";
  else if (name.startsWith("--")) element.style.setProperty(name, value ?? "");
  else if (value == null || value === false) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
