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
