//! Debian's images, with and without extensions.

use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_lab::machine::images::Image;
use serde_json::json;

use crate::harness::beside_others;

#[test]
fn pgvector_and_postgis_serve_the_application_and_its_readers() {
    beside_others(async |test| {
        test.lab.provide(Image::Extensions).await?;
        let extensions = json!([{"name": "vector"}, {"name": "postgis"}, {"name": "postgis_topology"}]);
        let databases = json!([{"name": "app", "extensions": extensions, "readers": ["reporting"]}]);
        let fields = json!({"instances": 2, "image": Image::Extensions.name(), "roles": [{"name": "reporting"}], "databases": databases});
        let shop = test.cluster(fields).await?;
        let places = "CREATE TABLE places (name text, taste vector(2), at geography);
            CREATE INDEX ON places USING hnsw (taste vector_l2_ops); CREATE INDEX ON places USING gist (at);
            INSERT INTO places VALUES ('a', '[0,1]', 'POINT(0 0)'), ('b', '[1,0]', 'POINT(1 0)')";
        shop.database("rw").await?.query_patiently(places).await?;
        let nearest =
            "SELECT name, round(ST_Distance(at, 'POINT(0 0)')) FROM places ORDER BY taste <-> '[1,0.1]' LIMIT 1";
        assert_eq!(shop.database_as("reporting", "ro").await?.query_patiently(nearest).await?, "b|111319");
        Ok(())
    });
}

#[test]
fn an_image_with_debians_folders_starts_and_switches_over() {
    beside_others(async |test| {
        test.lab.provide(Image::PostgresDebian).await?;
        let cluster = test.cluster(json!({"image": Image::PostgresDebian.name()})).await?;
        let found = "SELECT setting FROM pg_config WHERE name = 'BINDIR'";
        assert_eq!(cluster.psql("shop-1", found).await?, "/usr/lib/postgresql/17/bin");
        lose_primary(&cluster, PrimaryFault::PodDeleted).await?;
        cluster.wait_healthy().await.map(drop)
    });
}
