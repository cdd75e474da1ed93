// A form from a JSON Schema. Each part is { element, read }, and `read` gives undefined for one left empty.

import { parse } from "./api.js";
import { fill, h, labelled } from "./dom.js";
import { isObject, plain } from "./show.js";

const DEEPEST = 5;

/** The schema that a value suggests, for one that came without. */
export function schemaOf(value) {
  if (!isObject(value)) return ["string", "number", "boolean"].includes(typeof value) ? { type: typeof value } : {};
  const properties = Object.fromEntries(Object.entries(value).map(([name, each]) => [name, isObject(each) ? {} : schemaOf(each)]));
  return { type: "object", properties, required: Object.keys(value).filter((name) => value[name] !== "") };
}

export function formFor(schema, label, initial) {
  return part(schema, { root: schema, label, initial, isRequired: true, depth: 0 });
}

function resolved(schema, root) {
  if (!isObject(schema)) return {};
  const { $ref, ...own } = schema;
  const target = $ref?.startsWith?.("#/") ? $ref.slice(2).split("/").reduce((at, name) => at?.[name], root) : null;
  return { ...target, ...own };
}

function part(given, at) {
  const schema = resolved(given, at.root);
  at = { ...at, initial: at.initial === undefined ? schema.default : at.initial };
  const listed = schema.anyOf ?? schema.oneOf;
  const branches = Array.isArray(listed) ? listed.map((each) => resolved(each, at.root)) : [];
  const real = branches.filter((each) => each.type !== "null");
  if (at.depth > DEEPEST) return json(schema, at);
  if ("const" in schema) return { element: null, read: () => schema.const };
  if (Array.isArray(schema.enum)) return choice(schema, at, schema.enum.map((each) => [typeof each === "string" ? each : JSON.stringify(each), each]));
  if (isObject(schema.properties)) return object(schema, at);
  if (real.length === 1) {
    const inner = part({ description: schema.description, ...real[0] }, { ...at, isRequired: at.isRequired && branches.length === 1, depth: at.depth + 1 });
    return { element: inner.element, read: () => inner.read() ?? (at.isRequired ? null : undefined) };
  }
  if (real.length) return either(real, at);
  if (schema.type === "boolean") return choice(schema, at, [["Yes", true], ["No", false]]);
  if (schema.type === "string") return text(schema, at);
  if (schema.type === "number" || schema.type === "integer") return number(schema, at);
  return json(schema, at);
}

function field(schema, at, control, read, note = "") {
  control.required = at.isRequired;
  const hint = [schema.description, note, !at.isRequired && "Optional."].filter((each) => each && typeof each === "string").join(" ");
  return { element: labelled(plain(at.label), control, hint), read };
}

function text(schema, at) {
  const initial = typeof at.initial === "string" ? at.initial : undefined;
  const control = h("textarea", { rows: initial?.length > 60 || initial?.includes("\n") ? 4 : 1 }, initial);
  const shown = control.value; // a browser changes line ends, and that is no edit
  return field(schema, at, control, () => (control.value === shown ? initial : control.value || (initial && "")));
}

function number(schema, at) {
  const limits = { min: schema.minimum, max: schema.maximum, step: schema.type === "integer" ? 1 : "any" };
  const control = h("input", { type: "number", value: at.initial, ...limits });
  const read = () => (/^-?[1-9]\d*$/.test(control.value) ? parse(control.value) : Number(control.value));
  return field(schema, at, control, () => (control.value ? read() : undefined));
}

function choice(schema, at, options) {
  const items = options.map(([name, each], place) => h("option", { value: place, selected: each === at.initial }, plain(name)));
  const control = h("select", {}, h("option", { value: "" }, "Choose…"), items);
  return field(schema, at, control, () => options[control.value]?.[1]);
}

function json(schema, at) {
  const initial = JSON.stringify(at.initial, null, 2);
  const control = h("textarea.code", { rows: initial?.includes("\n") ? 5 : 2, spellcheck: "false" }, initial);
  const read = () => {
    try {
      return control.value.trim() ? parse(control.value) : undefined;
    } catch (error) {
      throw new Error(`${at.label} is not valid JSON. Text needs "quotes". ${error.message}`);
    }
  };
  return field(schema, at, control, read, "As JSON.");
}

function object(schema, at) {
  const isNeeded = (name) => at.isRequired && Array.isArray(schema.required) && schema.required.includes(name);
  const parts = Object.entries(schema.properties).map(([name, each]) => [
    name,
    part(each, { root: at.root, label: name, initial: at.initial?.[name], isRequired: isNeeded(name), depth: at.depth + 1 }),
  ]);
  const elements = parts.map(([, each]) => each.element);
  const read = () => {
    const entries = parts.map(([name, each]) => [name, each.read()]).filter(([, each]) => each !== undefined);
    return entries.length || at.isRequired ? Object.fromEntries(entries) : undefined;
  };
  return { element: at.depth ? h("fieldset", {}, h("legend", {}, plain(at.label)), elements) : h("div.stack", {}, elements), read };
}

function either(branches, at) {
  const nameOf = (each) => Object.values(each.properties ?? {}).find((one) => one?.const)?.const ?? each.const ?? each.title ?? each.type;
  const picker = choice({}, { ...at, initial: undefined }, branches.map((each, place) => [String(nameOf(each) ?? place + 1), each]));
  const slot = h("div");
  let chosen = null;
  picker.element.addEventListener("change", () => {
    chosen = picker.read() && part(picker.read(), { ...at, isRequired: true, depth: at.depth + 1 });
    fill(slot, chosen?.element);
  });
  return { element: h("div.stack", {}, picker.element, slot), read: () => chosen?.read() };
}
