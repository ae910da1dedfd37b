// The workers of workers.py, with node-postgres.

const { setTimeout: sleep } = require("node:timers/promises");
const { Pool } = require("pg");

const WORKERS = 3;
const PAUSE_MILLIS = 100;

const pool = new Pool({ connectionString: process.env.DATABASE_URL });
// Without a listener, an error on an idle connection ends the process.
pool.on("error", (/** @type {Error} */ error) => console.log(`failed ${error}`));

/** @param {number} worker */
async function work(worker) {
  for (let number = 0; ; number++) {
    const key = `${process.env.WRITER}/${worker}/${number}`;
    try {
      await pool.query(`INSERT INTO orders VALUES ('${key}')`);
      console.log(`committed ${key} ${Date.now() * 1000}`);
      if (worker === WORKERS - 1) {
        await pool.query("SELECT pg_sleep(600)");
      }
    } catch (error) {
      console.log(`failed ${error}`);
    }
    await sleep(PAUSE_MILLIS);
  }
}

// This pool opens connections only as they are needed.
Promise.all(Array.from({ length: 5 }, () => pool.query("SELECT 1"))).then(() => {
  for (let worker = 0; worker < WORKERS; worker++) {
    void work(worker);
  }
});
