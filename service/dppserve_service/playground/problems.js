// A refusal in plain words.

const OPENINGS = {
  size_above_rank: "This kernel cannot tell that many items apart. Lower the size, or choose another kernel.",
  beyond_limits: "That is more work than this server allows.",
  needs_job: "That takes too long for this page. Lower the size, or use the dppserve command.",
  deadline_exceeded: "That took too long for this page. Lower the size, or use the dppserve command.",
  overloaded: "The server is busy. Try again in a moment.",
  not_ready: "The server is still starting. Try again in a moment.",
  not_found: "The data is no longer on the server. Choose other data, or upload it again.",
  forbidden: "The server does not let you do that.",
  too_large: "That is too large for this server.",
};

/** What happened and what to do, and then the server's own words. */
export function inPlainWords({ code, message }) {
  return code in OPENINGS ? `${OPENINGS[code]}\n${message}` : message;
}
