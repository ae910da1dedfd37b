// The little of Node's and node-postgres's types that orders.js needs.
declare const process: { env: Record<string, string | undefined> };

declare module "node:timers/promises" {
  export function setTimeout(millis: number): Promise<void>;
}

declare module "pg" {
  export class Pool {
    constructor(options: { connectionString?: string });
    on(event: "error", listener: (error: Error) => void): void;
    query(sql: string): Promise<unknown>;
  }
}
