import sqlalchemy
import workers

engine = sqlalchemy.create_engine(sqlalchemy.make_url(workers.URI).set(drivername="postgresql+psycopg"))


def execute(statement: str) -> None:
    with engine.begin() as connection:
        connection.execute(sqlalchemy.text(statement))


# This pool opens connections only as they are needed.
for idle in [engine.connect() for _ in range(5)]:
    idle.close()
workers.run_threads(execute, sqlalchemy.exc.SQLAlchemyError)
