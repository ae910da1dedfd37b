import asyncio

import asyncpg
import workers


async def work(pool: asyncpg.Pool, worker: int) -> None:
    for key, insert in workers.inserts(worker):
        try:
            await pool.execute(insert)
            workers.acknowledge(key)
            if worker == workers.WORKERS - 1:
                await pool.execute(workers.LONG_QUERY)
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            workers.say(f"failed {error!r}")
        await asyncio.sleep(workers.PAUSE_SECONDS)


async def main() -> None:
    pool = await asyncpg.create_pool(workers.URI)
    await asyncio.gather(*(work(pool, worker) for worker in range(workers.WORKERS)))


asyncio.run(main())
