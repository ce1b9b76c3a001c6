/** A small seeded generator (xorshift32), so that a failing case can be replayed from its seed. */
export function seeded(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b1) || 1;
  const below = (limit) => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return Math.floor(((state >>> 0) / 2 ** 32) * limit);
  };
  return { below, pick: (list) => list[below(list.length)], chance: (odds) => below(1000) < odds * 1000 };
}

export const LETTERS = [...'ab {}[]\\":,\n\r\t\u2028\uFEFFé日🙂'];

export const many = (count, make) => Array.from({ length: count }, (_, index) => make(index));

export const words = (random, limit) => many(random.below(limit), () => random.pick(LETTERS)).join("");

/** The bytes of `text`, cut anywhere, inside characters too. */
export function chop(random, text, limit) {
  const chunks = [];
  for (let rest = Buffer.from(text); rest.length > 0; rest = rest.subarray(chunks.at(-1).length)) {
    chunks.push(rest.subarray(0, 1 + random.below(limit)));
  }
  return chunks;
}

/** A step that writes each chunk on its own. The pause only keeps the pipe from joining them. */
export const dribble = (descriptor, chunks) => ({
  js: `import fs from "node:fs";
    for (const chunk of ${JSON.stringify(chunks.map((chunk) => chunk.toString("hex")))}) {
      fs.writeSync(${descriptor}, Buffer.from(chunk, "hex"));
      await new Promise((resolve) => setTimeout(resolve, 1));
    }`,
});
