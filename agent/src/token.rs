//! The token that goes with each request to the Kubernetes API.
//!
//! A token names its ServiceAccount by UID. So one that is deleted and made again voids the pod's token, which the
//! kubelet renews only after 48 minutes. The operator then supplies another for the meantime.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use hyper::Request;
use hyper::header::{AUTHORIZATION, HeaderValue};

#[derive(Clone)]
pub struct Token {
    file: PathBuf,
    /// Only in memory, since every folder that the agent can write is PostgreSQL's too.
    substitute: Arc<Mutex<Option<Substitute>>>,
}

struct Substitute {
    token: String,
    /// What the file held when it came.
    replaces: String,
}

impl Token {
    pub fn in_file(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into(), substitute: Arc::default() }
    }

    /// Without one, the API server refuses the request, and says why.
    fn mounted(&self) -> String {
        std::fs::read_to_string(&self.file).unwrap_or_default()
    }

    pub fn substitute(&self, token: String) {
        let substitute = Substitute { token, replaces: self.mounted() };
        *self.substitute.lock().unwrap_or_else(PoisonError::into_inner) = Some(substitute);
    }

    pub fn authorize<B>(&self, mut request: Request<B>) -> Request<B> {
        let (mounted, substitute) = (self.mounted(), self.substitute.lock().unwrap_or_else(PoisonError::into_inner));
        let token = substitute
            .as_ref()
            .filter(|substitute| substitute.replaces == mounted)
            .map_or(&mounted, |substitute| &substitute.token);
        if let Ok(mut header) = HeaderValue::try_from(format!("Bearer {}", token.trim())) {
            header.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, header);
        }
        request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_substitute_serves_until_the_kubelet_renews_the_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let token = Token::in_file(file.path());
        let sent = || token.authorize(Request::new(())).headers()[AUTHORIZATION].clone();
        std::fs::write(&file, "void\n").unwrap();
        assert_eq!(sent(), "Bearer void");
        token.substitute("meanwhile".to_owned());
        assert_eq!(sent(), "Bearer meanwhile");
        std::fs::write(&file, "renewed").unwrap();
        assert_eq!(sent(), "Bearer renewed");
    }
}
