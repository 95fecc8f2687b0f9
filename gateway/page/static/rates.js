// From the counts in two scenes to what happened between them. A new process counts from zero.

export const castKey = ({ lineup }) => JSON.stringify([lineup.model, lineup.replica]);

/** For each pair of a cast's actors that has ever had a message: `{from, to, rate}`. */
export function trafficOf(cast, scene, before) {
  const earlier = before?.casts.find((one) => castKey(one) === castKey(cast))?.lineup.figures ?? [];
  return cast.lineup.figures.flatMap(({ actor, pid, sent = {} }) => {
    const had = earlier.find((one) => one.actor === actor && one.pid === pid)?.sent ?? {};
    return Object.entries(sent).map(([to, count]) => {
      const rate = before ? rise(had[to] ?? 0, count) / (scene.time_s - before.time_s) : 0;
      return { from: actor, to, rate };
    });
  });
}

/** A point for each plot. A mean is null if there was nothing to take it of. */
export function sampleOf(scene, before) {
  const had = before.gateway.pid === scene.gateway.pid ? before.totals : {};
  const more = (name) => rise(had[name] ?? 0, scene.totals[name]);
  const seconds = scene.time_s - before.time_s;
  const sum = (name) => scene.casts.reduce((total, cast) => total + cast[name], 0);
  return {
    timeS: scene.time_s,
    output: more("output_tokens") / seconds,
    prompt: more("prompt_tokens") / seconds,
    cached: more("cached_tokens") / seconds,
    firstToken: mean(more("first_token_s"), more("first_tokens")),
    betweenTokens: mean(more("between_tokens_s"), more("output_tokens") - more("first_tokens")),
    running: sum("running"),
    waiting: sum("waiting"),
    cache: Math.max(0, ...scene.casts.map((cast) => cast.cache_usage_ratio)),
  };
}

const rise = (before, now) => (now < before ? now : now - before);
const mean = (total, count) => (count ? total / count : null);
