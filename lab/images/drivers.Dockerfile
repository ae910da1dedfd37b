# What the applications in lab/drivers need, for `./dev bench drivers`, and HAProxy to play a load balancer.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    python3-psycopg python3-psycopg-pool python3-sqlalchemy python3-asyncpg nodejs node-pg \
    default-jdk-headless libhikaricp-java libpostgresql-jdbc-java haproxy \
 && apt-get clean
ENV NODE_PATH=/usr/share/nodejs \
    CLASSPATH=/usr/share/java/HikariCP.jar:/usr/share/java/postgresql.jar:/usr/share/java/slf4j-api.jar:/usr/share/java/slf4j-nop.jar
