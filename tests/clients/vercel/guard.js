// Stops Node before it looks up or calls any address but the test server's, and logs the attempt.
import { appendFileSync } from "node:fs";
import { Socket } from "node:net";

const server = new URL(process.env.SERVER_URL).host;
const connect = Socket.prototype.connect;

Socket.prototype.connect = function (...given) {
  const [{ host, port }] = given.flat();
  if (`${host}:${port}` === server) return connect.apply(this, given);
  appendFileSync(process.env.STRAY_LOG, `${host}:${port}\n`);
  throw new Error(`${host}:${port} is not the test server`);
};
