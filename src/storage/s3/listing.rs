//! Leaves out of a listing the keys that no path can name, such as `a//b`.
//!
//! S3 allows them, but the library fails a whole page for one. So they go before it sees the page.

use std::sync::Once;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::path::Path as Key;
use tracing::warn;

#[derive(Debug)]
pub struct FilteringConnector;

impl HttpConnector for FilteringConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(FilteringClient(client)))
    }
}

#[derive(Debug)]
struct FilteringClient(HttpClient);

#[async_trait]
impl HttpService for FilteringClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let query = request.uri().query().unwrap_or_default();
        let is_listing = query.split('&').any(|pair| pair == "list-type=2");
        let response = self.0.execute(request).await?;
        if !is_listing {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let page = without_odd_keys(&String::from_utf8_lossy(&body.bytes().await?));
        Ok(HttpResponse::from_parts(head, page.into()))
    }
}

/// A `<` in a key is escaped, so the tags can be found as text.
fn without_odd_keys(page: &str) -> String {
    static WARNING: Once = Once::new();
    let mut kept = String::with_capacity(page.len());
    for piece in page.split_inclusive("</Contents>") {
        let (before, object) = piece.split_at(piece.find("<Contents>").unwrap_or(piece.len()));
        kept.push_str(before);
        let key = super::element(object, "Key").unwrap_or_default();
        let key = quick_xml::escape::unescape(key).unwrap_or(key.into());
        // The library would drop a leading slash, and so name another object.
        if Key::parse(&key).is_ok() && !key.starts_with('/') {
            kept.push_str(object);
        } else if super::element(object, "Size") != Some("0") {
            WARNING.call_once(|| {
                warn!("passing over the object {key:?}, and any other whose key is not a path; rename those that are needed");
            });
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_objects_with_odd_keys_are_left_out() {
        let page = |keys: &[&str]| {
            let object = |key| format!("<Contents><Key>{key}</Key><Size>1</Size></Contents>");
            let objects: String = keys.iter().map(object).collect();
            format!("<List><Prefix>a//</Prefix>{objects}<Next>t//</Next></List>")
        };
        let odd = ["a//b", "a//", "/a", "a/./b", "a/../b", "a&#13;", "a\tb"];
        let plain = ["a/", "a/&lt;Key&gt;", "a/it&#39;s", "a/..b"];
        let mixed = [&odd[..2], &plain[..1], &odd[2..6], &plain[1..], &odd[6..]].concat();
        assert_eq!(without_odd_keys(&page(&mixed)), page(&plain));
        assert_eq!(without_odd_keys(&page(&odd)), page(&[]));
    }
}
