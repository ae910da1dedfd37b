//! An S3 clone in memory, on loopback, with the faults that a real server cannot be made to have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use howdah_archive::Access;
use jiff::Timestamp;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Conditions {
    #[default]
    Honoured,
    Ignored,
    Rejected,
}

pub struct Request {
    pub method: Method,
    pub uri: String,
    pub headers: HeaderMap,
}

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<String, Bytes>,
    pub requests: Vec<Request>,
    pub conditions: Conditions,
    /// The next puts of names that end so are stored, and then answered with an error.
    pub lost_answers: (&'static str, u32),
    /// After this many deletions, the rest are denied.
    pub deletions_left: Option<usize>,
    /// The answer to everything.
    pub refusal: Option<(u16, &'static str)>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = Arc::clone(&mock.state);
        let handler = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let mut state = state.lock().unwrap();
            let response = state.answer(&method, &uri, &headers, body);
            state.requests.push(Request { method, uri: uri.to_string(), headers });
            response
        };
        let router = axum::Router::new().fallback(handler).layer(DefaultBodyLimit::disable());
        tokio::spawn(axum::serve(listener, router).into_future());
        mock
    }

    pub fn access(&self) -> Access {
        super::bucket("s3://bucket", &self.endpoint, "id", "secret")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn answer(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: Bytes) -> Response {
        let url = reqwest::Url::parse(&format!("http://127.0.0.1{uri}")).unwrap();
        let query: BTreeMap<_, _> = url.query_pairs().collect();
        let name = uri.path().strip_prefix("/bucket/").unwrap_or_default();
        let conditional = headers.contains_key("if-none-match");
        let stored = [("etag", "\"1\""), ("last-modified", "Sun, 01 Mar 2026 00:00:00 GMT")];
        if let Some((status, code)) = self.refusal {
            return self.error(status, code);
        }
        match *method {
            Method::GET if query.contains_key("list-type") => {
                self.list(query.get("prefix").map_or("", |prefix| prefix), query.contains_key("delimiter"))
            }
            Method::PUT if conditional && self.conditions == Conditions::Rejected => self.error(501, "NotImplemented"),
            Method::PUT
                if conditional && self.conditions == Conditions::Honoured && self.objects.contains_key(name) =>
            {
                self.error(412, "PreconditionFailed")
            }
            Method::PUT => {
                self.objects.insert(name.to_owned(), body);
                if self.lost_answers.1 > 0 && name.ends_with(self.lost_answers.0) {
                    self.lost_answers.1 -= 1;
                    return self.error(503, "SlowDown");
                }
                stored.into_response()
            }
            Method::DELETE if self.deletions_left == Some(0) => self.error(403, "AccessDenied"),
            Method::DELETE => {
                self.deletions_left = self.deletions_left.map(|left| left - 1);
                self.objects.remove(name);
                StatusCode::NO_CONTENT.into_response()
            }
            _ => match self.objects.get(name) {
                Some(object) => (stored, object.clone()).into_response(),
                None => self.error(404, "NoSuchKey"),
            },
        }
    }

    fn error(&self, status: u16, code: &str) -> Response {
        let body = format!("<Error><Code>{code}</Code><RequestId>{}</RequestId></Error>", self.requests.len());
        (StatusCode::from_u16(status).unwrap(), body).into_response()
    }

    fn list(&self, prefix: &str, delimited: bool) -> Response {
        let now = Timestamp::now();
        let entry = |(name, object): (&String, &Bytes)| {
            Some(match name.strip_prefix(prefix)?.split_once('/').filter(|_| delimited) {
                Some((folder, _)) => format!("<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"),
                None => format!(
                    "<Contents><Key>{name}</Key><Size>{}</Size><LastModified>{now}</LastModified></Contents>",
                    object.len()
                ),
            })
        };
        let entries: BTreeSet<String> = self.objects.iter().filter_map(entry).collect();
        format!("<ListBucketResult>{}</ListBucketResult>", entries.into_iter().collect::<String>()).into_response()
    }
}
