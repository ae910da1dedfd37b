import psycopg
import psycopg_pool
import workers

pool = psycopg_pool.ConnectionPool(workers.URI, open=True)


def execute(statement: str) -> None:
    with pool.connection() as connection:
        connection.execute(statement.encode())


pool.wait()
workers.run_threads(execute, psycopg.Error)
