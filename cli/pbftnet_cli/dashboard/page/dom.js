// Builds elements. A string only ever becomes a text node or an attribute's value, never markup.

export const byId = (id) => document.getElementById(id);

export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

/** Gives `parent` these children. What is unchanged stays, and so do focus and selected text. */
export function show(parent, ...children) {
  const wanted = present(children).map((each) => (each instanceof Node ? each : new Text(each)));
  const existing = [...parent.childNodes];
  for (const [index, node] of wanted.entries()) {
    const old = existing[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (old.nodeName !== node.nodeName || node instanceof Text) old.replaceWith(node);
    else {
      for (const name of old.getAttributeNames()) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      show(old, ...node.childNodes);
    }
  }
  for (const old of existing.slice(wanted.length)) old.remove();
}

const present = (children) => children.flat(3).filter((each) => each != null && each !== false);

export const notice = (tone, lead, text) =>
  h("p", { class: `notice ${tone}` }, h("strong", {}, lead), " ", text);

export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);

export const muted = (text) => h("span", { class: "muted" }, text);

export const figure = (name, ...value) => h("div", {}, h("dt", {}, name), h("dd", {}, value));

/** It looks short, but is whole for copying and searching. */
export function account(address) {
  const middle = h("span", { class: "elided" }, address.slice(6, -4));
  return h("code", { title: address }, address.slice(0, 6), middle, address.slice(-4));
}

/** A row is a list of cells. Each cell names its column, for narrow screens that hide the head. */
export function table(kind, columns, rows) {
  const cell = (content, index) => h("td", { "data-column": columns[index] }, content);
  return h(
    "table",
    { class: kind },
    h("thead", {}, h("tr", {}, columns.map((name) => h("th", { scope: "col" }, name)))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map(cell)))),
  );
}

export const { format: count } = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const { format: signed } = new Intl.NumberFormat("en", {
  signDisplay: "exceptZero",
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
});

export const measured = (value) => String(Number(value.toPrecision(4)));
