//! An S3 clone in memory, on loopback, with the faults that a real server cannot be made to have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use howdah_archive::{Access, Location};
use jiff::Timestamp;

const SECOND: Duration = Duration::from_secs(1);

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
    /// As under Google's retention policy, only these objects can then be overwritten or deleted.
    pub is_write_once: bool,
    pub unlocked: BTreeSet<String>,
    /// As Google does with versioning.
    pub keeps_generations: bool,
    /// As Amazon does under Object Lock.
    pub demands_checksum: bool,
    /// As Ceph does where listing is allowed only under a prefix.
    pub denies_missing: bool,
    /// The code of a 403 for reading names that end so.
    pub unreadable: Option<(&'static str, &'static str)>,
    /// How many writes came within a second of the last to the same object.
    pub hasty_overwrites: usize,
    /// After this many requests, all are refused for a second.
    pub burst: Option<usize>,
    pub throttled: usize,
    /// A listing ends there, and does not say that it was cut.
    pub longest_listing: Option<usize>,
    served: usize,
    throttled_since: Option<Instant>,
    written: BTreeMap<String, Instant>,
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

    /// With a key that asks for no token.
    pub fn google(&self) -> Access {
        let key = r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#;
        let credentials = super::entries(&[("key.json", key)]);
        Access { location: Location::Url("gs://bucket".into()), credentials, ..self.access() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn answer(&mut self, method: &Method, uri: &Uri, headers: &HeaderMap, body: Bytes) -> Response {
        let url = reqwest::Url::parse(&format!("http://127.0.0.1{uri}")).unwrap();
        let query: BTreeMap<_, _> = url.query_pairs().collect();
        // Google's client escapes every character of a name.
        let escaped = format!("http://127.0.0.1?name={}", uri.path().strip_prefix("/bucket/").unwrap_or_default());
        let name = &reqwest::Url::parse(&escaped).unwrap().query_pairs().next().unwrap().1.into_owned()[..];
        let conditional = headers.contains_key("if-none-match");
        let stored =
            [("etag", "\"1\""), ("last-modified", "Sun, 01 Mar 2026 00:00:00 GMT"), ("x-goog-generation", "1")];
        if let Some((status, code)) = self.refusal {
            return self.error(status, code);
        }
        if self.is_throttling() {
            return self.error(429, "TooManyRequests");
        }
        let is_locked = self.is_write_once && self.objects.contains_key(name) && !self.unlocked.contains(name);
        match *method {
            Method::GET if query.contains_key("comp") => {
                "<EnumerationResults><Blobs/></EnumerationResults>".into_response()
            }
            Method::HEAD if self.keeps_generations && query.contains_key("generation") => (stored, "x").into_response(),
            Method::PUT | Method::DELETE if is_locked => self.error(403, "RetentionPolicyNotMet"),
            Method::PUT if self.demands_checksum && !headers.contains_key("x-amz-checksum-sha256") => {
                self.error(400, "InvalidRequest</Code><Code>Content-MD5 OR x-amz-checksum- HTTP header is required")
            }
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
                let last = self.written.insert(name.to_owned(), Instant::now());
                self.hasty_overwrites += usize::from(last.is_some_and(|last| last.elapsed() < SECOND));
                if self.lost_answers.1 > 0 && name.ends_with(self.lost_answers.0) {
                    self.lost_answers.1 -= 1;
                    return self.error(500, "InternalError");
                }
                stored.into_response()
            }
            Method::DELETE if self.deletions_left == Some(0) => self.error(403, "AccessDenied"),
            Method::DELETE => {
                self.deletions_left = self.deletions_left.map(|left| left - 1);
                self.objects.remove(name);
                StatusCode::NO_CONTENT.into_response()
            }
            _ => match (self.objects.get(name), self.unreadable.filter(|(ending, _)| name.ends_with(ending))) {
                (Some(_), Some((_, code))) => self.error(403, code),
                (Some(object), None) => (stored, object.clone()).into_response(),
                (None, _) if self.denies_missing => self.error(403, "AccessDenied"),
                (None, _) => self.error(404, "NoSuchKey"),
            },
        }
    }

    fn is_throttling(&mut self) -> bool {
        let Some(burst) = self.burst else { return false };
        if self.throttled_since.take_if(|since| since.elapsed() >= SECOND).is_some() {
            self.served = 0;
        }
        self.served += 1;
        if self.served > burst {
            self.throttled_since.get_or_insert_with(Instant::now);
            self.throttled += 1;
        }
        self.served > burst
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
        let entries: String = entries.into_iter().take(self.longest_listing.unwrap_or(usize::MAX)).collect();
        format!("<ListBucketResult>{entries}</ListBucketResult>").into_response()
    }
}
