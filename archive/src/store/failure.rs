//! Turns a client's errors into advice.
//!
//! Their own text holds request ids, durations and URLs that may be signed, so only the status and the store's
//! error code are passed on. object_store has no public type that holds either, so both are read from the text.

use object_store::client::{HttpError, HttpErrorKind};

use crate::Error;

pub struct Failure {
    /// Of all causes, in lower case.
    text: String,
    status: Option<u16>,
    code: Option<String>,
    transport: Option<HttpErrorKind>,
    /// The request was to a token service, and not to the store.
    asked_for_identity: bool,
}

impl Failure {
    pub fn of(error: &object_store::Error) -> Self {
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        let text = causes().map(ToString::to_string).collect::<Vec<_>>().join(": ");
        Self::new(&text, causes().find_map(|cause| cause.downcast_ref().map(HttpError::kind)))
    }

    fn new(text: &str, transport: Option<HttpErrorKind>) -> Self {
        let after = |mark: &str| text.split_once(mark).map(|(_, rest)| rest);
        let status = after("status code: ").and_then(|rest| rest.get(..3)?.parse().ok());
        let code = after("<Code>").or_else(|| after("(code: ")).map(|rest| {
            rest.chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '.').take(64).collect::<String>()
        });
        let asked_for_identity = IDENTITY_REQUESTS.iter().any(|mark| text.contains(mark));
        // Names in the URL, which comes first, must not pass for symptoms.
        let text = text.split_whitespace().filter(|word| !word.contains("://")).collect::<Vec<_>>().join(" ");
        Self { text: text.to_lowercase(), status, code, transport, asked_for_identity }
    }

    pub fn lacks_bucket(&self) -> bool {
        matches!(self.code.as_deref(), Some("NoSuchBucket" | "ContainerNotFound"))
    }

    pub fn is_unsupported(&self) -> bool {
        self.status == Some(501) || matches!(self.code.as_deref(), Some("NotImplemented" | "UnsupportedHeader"))
    }

    /// Access is denied to credentials that the store knows. The answer to a `HEAD` has no code.
    pub fn is_denial(&self) -> bool {
        !self.asked_for_identity
            && self.status == Some(403)
            && matches!(self.code.as_deref(), None | Some("AccessDenied"))
    }

    pub fn demands_checksum(&self) -> bool {
        let is_demand = self.says(&["required", "missing"]) && self.says(&["checksum", "content-md5", "contentmd5"]);
        self.status == Some(400) && is_demand
    }

    fn says(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.text.contains(word))
    }

    fn is_throttled(&self) -> bool {
        self.status == Some(429) || self.code.as_deref().is_some_and(|code| THROTTLED.contains(&code))
    }

    pub fn explain(&self, verb: &str, url: &str, has_secret: bool) -> Error {
        let (kind, advice) = match (has_secret, self.code.as_deref()) {
            (false, _) if self.asked_for_identity => self.no_identity(),
            (false, Some("ExpiredToken")) => (Error::Unavailable as fn(_) -> _, "the pod's keys are being renewed"),
            _ => self.advice(verb),
        };
        let said = match (self.status, &self.code) {
            (Some(status), Some(code)) => format!(" ({status} {code})"),
            (Some(status), None) => format!(" ({status})"),
            (None, Some(code)) => format!(" ({code})"),
            (None, None) => String::new(),
        };
        kind(format!("cannot {verb} {url}{said}: {advice}"))
    }

    fn no_identity(&self) -> (fn(String) -> Error, &'static str) {
        // A token service answers 400 to its own troubles too, and to a token that the kubelet is about to renew.
        let passes = matches!(self.code.as_deref(), Some("IDPCommunicationError" | "ExpiredTokenException"))
            || self.says(&["retrieve verification key"]);
        match self.status {
            _ if self.is_throttled() => (Error::Throttled, NO_TOKEN),
            _ if passes => (Error::Unavailable, NO_TOKEN),
            Some(400..=404) => (Error::Refused, NO_IDENTITY),
            _ => (Error::Unavailable, NO_IDENTITY),
        }
    }

    fn advice(&self, verb: &str) -> (fn(String) -> Error, &'static str) {
        use Error::{Locked, Refused, Throttled, Unavailable};
        let says = |words: &[&str]| self.says(words);
        if let Some(transport) = self.transport {
            return match transport {
                _ if says(&["notvalidforname", "not valid for name"]) => {
                    (Refused, "its certificate is for another name. Correct endpoint, or set pathStyle to true")
                }
                _ if says(&["expired"]) => (Refused, "its certificate has expired. Renew it"),
                _ if says(&["certificate"]) => {
                    (Refused, "its certificate is not trusted. Name a Secret that holds it or its CA in caSecret")
                }
                _ if says(&["corrupt message"]) => (Refused, "it does not speak TLS. Begin endpoint with http://"),
                _ if says(&["dns error"]) => {
                    (Unavailable, "its host name is not known. Check endpoint, region and pathStyle")
                }
                HttpErrorKind::Connect | HttpErrorKind::Timeout => {
                    (Unavailable, "it cannot be reached. Check endpoint, the store, and the network to it")
                }
                _ => (Unavailable, "the connection broke. Check the store, and the network to it"),
            };
        }
        match (self.status, self.code.as_deref().unwrap_or_default()) {
            (_, "NoSuchBucket" | "ContainerNotFound") => {
                (Refused, "the bucket does not exist. Create it, or correct url")
            }
            (_, "RequestTimeTooSkewed") => (Refused, "the node's clock is far from the store's. Correct it"),
            (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion") => {
                (Refused, WRONG_REGION)
            }
            (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "AuthenticationFailed")
            | (_, "ExpiredToken" | "InvalidToken")
            | (Some(401), _) => (Refused, "the credentials are not accepted. Correct those in credentialsSecret"),
            (Some(507), _) | (_, "QuotaExceeded" | "XMinioAdminBucketQuotaExceeded") => {
                (Refused, "the store is full. Make room, or shorten the retention")
            }
            _ if self.is_throttled() => {
                (Throttled, "the store is overloaded, or limits the rate of requests. Raise its limit if this lasts")
            }
            (_, "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated") => (
                Refused,
                "an object has been moved to an archive class, such as Glacier, where it cannot be read. Restore the \
                 repository's objects from there, and remove the lifecycle rule that moves them",
            ),
            (Some(400..=404 | 501), code) if code.to_lowercase().starts_with("kms") || says(&KMS) => (
                Refused,
                "the store cannot use the KMS key. Check kmsKey, that the key is enabled, and that the credentials have \
                 kms:GenerateDataKey and kms:Decrypt for it",
            ),
            (Some(400 | 403 | 409) | None, _) if says(&LOCKED) && !self.demands_checksum() => {
                (Locked, "the bucket is write-once, and still protects the object")
            }
            (Some(403), _) | (_, "AccessDenied") if verb.starts_with("delete") => {
                (Refused, "the credentials may not delete, so nothing expires. Allow it, on S3 with s3:DeleteObject")
            }
            (Some(403), _) | (_, "AccessDenied") => (
                Refused,
                "access is denied. Check that the bucket exists, and that credentialsSecret or the service account's \
                 cloud identity may list, read and write there",
            ),
            (Some(400 | 501), _) if says(&["checksum", "content-md5"]) => {
                (Refused, "the store wants another checksum. Set checksum to one that it takes, or to None")
            }
            (Some(400), _) if says(&["to an https", "to https port"]) => {
                (Refused, "it speaks only TLS. Begin endpoint with https://")
            }
            (Some(404), _) => (Refused, "the bucket was not found. Check url, endpoint and pathStyle"),
            (Some(300..400), _) => (Refused, WRONG_REGION),
            (None, _) if says(&["redirect"]) => (Refused, WRONG_REGION),
            (Some(408 | 409 | 500 | 502..), _) | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest") => {
                (Unavailable, "the store is failing or overloaded. Check it if this lasts")
            }
            (Some(_), _) => (Refused, "the store refused the request. Check endpoint, region, pathStyle and checksum"),
            (None, _) => (Unavailable, "the answer makes no sense. Check that endpoint names the store's API"),
        }
    }
}

const KMS: [&str; 4] = ["kms:", "kms key", "kms is not", "with aws kms"];
const WRONG_REGION: &str = "the bucket is in another region. Set region to the bucket's";
/// A request for a web identity is the only one whose URL the client hides.
const IDENTITY_REQUESTS: [&str; 6] =
    ["POST REDACTED", "/latest/api/token", "/latest/meta-data/", "/v1/credentials", "token file", "token request"];
const NO_IDENTITY: &str = "the pod got no cloud identity. Set credentialsSecret, or give the service account an \
                               identity that the cloud trusts";
const NO_TOKEN: &str = "the cloud's token service gives no keys at the moment. Check it if this lasts";
const THROTTLED: [&str; 8] = [
    "SlowDown",
    "SlowDownRead",
    "SlowDownWrite",
    "ServerBusy",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "TooManyRequests",
];
/// As Amazon and Ceph, MinIO, R2, Google and Azure say it.
const LOCKED: [&str; 7] = [
    "by object lock",
    "worm protected",
    "objectlockedby",
    "retentionpolicynotmet",
    "objectunderactivehold",
    "blobimmutabledueto",
    "is subject to bucket's retention policy",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stores_answer_has_its_kind_and_remedy() {
        let kind = |error: &Error| format!("{error:?}").split_once('(').unwrap().0.to_owned();
        let (store, sts) = ("GET https://s3.example/b/k", "POST REDACTED");
        for (request, status, code, message, expected, remedy) in [
            (sts, 400, "IDPCommunicationError", "", "Unavailable", "token service"),
            (sts, 400, "ExpiredTokenException", "", "Unavailable", "token service"),
            (sts, 400, "InvalidIdentityToken", "Couldn't retrieve verification key", "Unavailable", "token service"),
            (sts, 400, "Throttling", "Rate exceeded", "Throttled", "token service"),
            (sts, 400, "InvalidIdentityToken", "Incorrect token audience", "Refused", "no cloud identity"),
            (sts, 403, "AccessDenied", "", "Refused", "no cloud identity"),
            (store, 400, "ExpiredToken", "", "Unavailable", "renewed"),
            (store, 429, "", "", "Throttled", "limits the rate"),
            (store, 503, "ServerBusy", "", "Throttled", "limits the rate"),
            (store, 403, "InvalidObjectState", "", "Refused", "Glacier"),
            (store, 409, "BlobArchived", "", "Refused", "lifecycle rule"),
            (store, 403, "AccessDenied", "Access Denied because object protected by object lock.", "Locked", "once"),
            (store, 403, "RetentionPolicyNotMet", "", "Locked", "write-once"),
            (store, 409, "BlobImmutableDueToPolicy", "", "Locked", "write-once"),
            (store, 403, "AccessDenied", "", "Refused", "access is denied"),
        ] {
            let body = format!("<Code>{code}</Code><Message>{message}</Message>");
            let text = format!("Error performing {request} - Server returned non-2xx status code: {status}: {body}");
            let error = Failure::new(&text, None).explain("read", "s3://b", false);
            assert!(kind(&error) == expected && error.to_string().contains(remedy), "{text}: {error:?}");
        }
    }
}
