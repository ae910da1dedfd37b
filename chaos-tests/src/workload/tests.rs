use super::*;

impl Database {
    /// Its client is a shell script.
    fn played_by(script: &'static str) -> Self {
        let client = Arc::new(move || Run::line("sh -c").arg(script));
        Self { client, skew: Skew::default(), login: Login::on_loopback() }
    }
}

impl Login {
    pub(super) fn on_loopback() -> Self {
        let [host, user, password, database, authority] = ["127.0.0.1", "app", "", "app", ""].map(String::from);
        Self { host, user, password, database, authority }
    }
}

impl Ledger {
    pub(crate) fn planted(writer: Moment, events: impl IntoIterator<Item = Event>) -> Self {
        let mut history = History::default();
        events.into_iter().for_each(|event| history.add(event));
        Self { database: Database::played_by("false"), writer, history }
    }
}

#[tokio::test]
async fn a_client_is_told_to_stop_and_its_last_words_are_kept() {
    let database = Database::played_by(r#"read request; read stop && echo '{"Unreachable": {"reason": "bye"}}'"#);
    let writer = async || database.spawn_writer(Style::Probing).await.unwrap();
    for ledger in [writer().await.abandon().await, writer().await.end().await.unwrap()] {
        assert_eq!(ledger.history.errors().collect::<Vec<_>>(), ["bye"]);
    }
}
