const byId = (id) => document.getElementById(id);
const whole = (value) => Math.round(value).toLocaleString("en");

function short(value, digits = 4) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: digits });
}

// Every text from the job goes through here or through `fill`, so none is taken as markup.
function make(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Gives `parent` these children, but changes only what differs, so that selected text stays selected.
// A child with a `data-key` is matched by it, and any other by its order.
function fill(parent, ...children) {
  const keyed = (nodes) => new Map([...nodes].map((node, at) => [node.dataset?.key ?? `${at} ${node.nodeName}`, node]));
  const old = keyed(parent.childNodes);
  const wanted = keyed(children.map((child) => (child instanceof Node ? child : new Text(child))));
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, node] of wanted) {
    if (old.get(key) === next) {
      update(next, node);
      next = next.nextSibling;
    } else {
      old.get(key)?.remove();
      parent.insertBefore(node, next);
    }
  }
}

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node instanceof Text) return retext(node, wanted.data);
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
  fill(node, ...wanted.childNodes);
}

// New text moves a selection's ends to its start, so they are put back.
function retext(node, text) {
  const selection = getSelection();
  const ends = [[selection.anchorNode, selection.anchorOffset], [selection.focusNode, selection.focusOffset]];
  const moved = (offset) => (offset === node.length ? text.length : Math.min(offset, text.length));
  const kept = ends.flatMap(([holder, offset]) => [holder, holder === node ? moved(offset) : offset]);
  node.data = text;
  if (kept.includes(node)) selection.setBaseAndExtent(...kept);
}
