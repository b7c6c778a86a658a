// A client for Node with no dependencies. docs/clients.md describes what it sends and receives.
import { randomUUID } from "node:crypto";
import { connect } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

const [url, run] = process.argv.slice(2);
if (!run) exit(2, "Usage: node examples/client.mjs redis://HOST:PORT RUN");
const { hostname, port } = new URL(url);
const client = `node-${randomUUID()}`;
const key = (name) => `apex:${run}:{${run}.clients}:${name}`;
let socket, chunks, lastId = 0;

function exit(code, text) {
  console.error(text);
  process.exit(code);
}

// The simulator: walk along a line from 0 to a goal at 5, in at most 30 steps. Action 0 goes left, and 1 goes right.
const spaces = { observation: { type: "Box", shape: [1], dtype: "float32" }, action: { type: "Discrete", n: 2 } };
class Walk {
  position = 0;
  steps = 0;
  observe = () => Buffer.from(Float32Array.of(this.position / 5).buffer);
  step(action) {
    this.position += action === 1 ? 1 : -1;
    this.steps += 1;
    const terminated = this.position === 5;
    return { reward: terminated ? 1 : -0.01, terminated, truncated: !terminated && this.steps === 30 };
  }
}

// Reads one RESP value at an offset. Gives [value, next offset], or nothing if it has not all arrived.
function parse(data, at = 0) {
  const end = data.indexOf("\r\n", at);
  if (end < 0) return;
  const type = String.fromCharCode(data[at]), line = data.toString("utf8", at + 1, end), size = Number(line);
  at = end + 2;
  if (type === "-") exit(1, `Redis: ${line}`);
  if (type === "+" || type === ":") return [line, at];
  if (size < 0) return [null, at];
  if (type === "$") return at + size + 2 > data.length ? null : [data.toString("utf8", at, at + size), at + size + 2];
  const items = [];
  while (items.length < size) {
    const item = parse(data, at);
    if (!item) return;
    items.push(item[0]);
    at = item[1];
  }
  return [items, at];
}

// Runs one Redis command. If the connection is lost, it gives null, and the next command connects again.
async function redis(...args) {
  if (!socket?.writable) {
    socket = connect({ host: hostname, port: port || 6379 }).on("error", (error) => console.error(error.message));
    chunks = socket[Symbol.asyncIterator]();
  }
  const parts = args.flatMap((arg) => [`$${Buffer.byteLength(arg)}\r\n`, arg, "\r\n"]);
  socket.write(Buffer.concat([`*${args.length}\r\n`, ...parts].map((part) => Buffer.from(part))));
  let data = Buffer.alloc(0), reply;
  while (!(reply = parse(data))) {
    const { value } = await chunks.next().catch(() => ({}));
    if (!value) return sleep(1000, null);
    data = Buffer.concat([data, value]);
  }
  return reply[0];
}

// Sends a message, and resends it each second until it has an answer other than "waiting".
async function ask(queue, header, body) {
  const id = ++lastId;
  const message = Buffer.concat([Buffer.from(`apex1 ${client} ${id}\n${JSON.stringify(header)}\n`), body]);
  for (let sent = 0, unanswered = 0; header.spaces || unanswered <= 5; sent++, unanswered++) {
    const ending = sent && (await redis("HGET", key("ended"), "reason"));
    if (ending) exit(0, `The run has ended: ${ending}`);
    if (sent) await redis("LREM", key(queue), "0", message);
    await redis("RPUSH", key(queue), message);
    if (sent || header.spaces) await redis("EXPIRE", key(queue), "60");
    for (let left = 1000, deadline = Date.now() + left; left > 0; left = deadline - Date.now()) {
      const popped = await redis("BLMPOP", `${left / 1000}`, "1", key(`answers:${client}`), "LEFT", "COUNT", "256");
      const answers = (popped?.[1] ?? []).flatMap((element) => JSON.parse(element));
      for (const answer of answers) if ("ended" in answer) exit(0, `The run has ended: ${answer.ended}`);
      for (const answer of answers.filter((answer) => answer.id === id)) {
        if (!("waiting" in answer)) return answer;
        [queue, unanswered] = [answer.queue, 0];
      }
    }
  }
  return { cut: "its actor is gone" };
}

async function play(walk) {
  let answer = await ask("starts", { spaces }, walk.observe());
  while (!("error" in answer)) {
    if ("cut" in answer) {
      answer = await ask("starts", { spaces, continued: true }, walk.observe());
      continue;
    }
    const result = walk.step(answer.action);
    answer = await ask(answer.queue, { ticket: answer.ticket, ...result }, walk.observe());
    if (!("error" in answer) && (result.terminated || result.truncated)) return;
  }
  exit(1, `Refused: ${answer.error}`);
}

for (let episode = 1; ; episode++) {
  const walk = new Walk();
  await play(walk);
  console.log(`Episode ${episode} ended at position ${walk.position} after ${walk.steps} steps`);
}
