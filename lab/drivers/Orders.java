import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.concurrent.locks.LockSupport;
import javax.sql.DataSource;

/** The workers of workers.py, with pgjdbc and HikariCP. */
final class Orders {
    private static final int WORKERS = 3;
    private static final long PAUSE_NANOS = 100_000_000;

    private Orders() {}

    public static void main(String[] arguments) {
        HikariDataSource pool = new HikariDataSource();
        pool.setJdbcUrl(System.getenv("DATABASE_URL"));
        for (int index = 0; index < WORKERS; index++) {
            int worker = index;
            new Thread(() -> work(pool, worker)).start();
        }
    }

    private static void work(DataSource pool, int worker) {
        for (long number = 0; ; number++) {
            String key = System.getenv("WRITER") + "/" + worker + "/" + number;
            try {
                execute(pool, "INSERT INTO orders VALUES ('" + key + "')");
                System.out.println("committed " + key + " " + System.currentTimeMillis() * 1000);
                if (worker == WORKERS - 1) {
                    execute(pool, "SELECT pg_sleep(600)");
                }
            } catch (SQLException error) {
                System.out.println("failed " + error);
            }
            LockSupport.parkNanos(PAUSE_NANOS);
        }
    }

    private static void execute(DataSource pool, String sql) throws SQLException {
        try (Connection connection = pool.getConnection(); Statement statement = connection.createStatement()) {
            statement.execute(sql);
        }
    }
}
