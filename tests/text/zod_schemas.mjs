// Writes zod_schemas.json: npm install zod@4 zod-to-json-schema && node zod_schemas.mjs
import { writeFileSync } from "node:fs";
import * as z4 from "zod";
import * as z3 from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const shared = (z) => ({
  record: z.record(z.string(), z.number().int()),
  enumKeys: z.record(z.enum(["a", "b"]), z.boolean()),
  shortKeys: z.record(z.string().min(2).max(3), z.boolean()),
  uuidKeys: z.record(z.string().uuid(), z.boolean()),
  union: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("a").default("a"), x: z.boolean().optional() }),
    z.object({ kind: z.literal("b").default("b") }),
  ]),
  optional: z.object({ a: z.boolean().optional().nullable(), never: z.never().optional() }),
  affixes: z.string().startsWith("a.").endsWith("z"),
  base64: z.string().base64(),
  duration: z.string().duration(),
});
const newer = Object.fromEntries(
  ["float32", "float64", "json", "email", "hostname", "nanoid", "emoji"].map((k) => [k, z4[k]()]),
);
export const types = {};
const lines = [];
function add(name, type, schema) {
  types[name] = type;
  lines.push(`${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
}
for (const [name, type] of Object.entries({ ...shared(z4), ...newer })) {
  add(`4 ${name}`, type, z4.toJSONSchema(type, { io: "input" }));
}
for (const [name, type] of Object.entries(shared(z3))) add(`3 ${name}`, type, zodToJsonSchema(type));
writeFileSync("zod_schemas.json", `{\n${lines.join(",\n")}\n}\n`);
