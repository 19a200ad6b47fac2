//! Makes one short sentence of an S3 failure. A server's answer may quote the access key, so no
//! answer is passed on whole.

use std::error::Error;

use muster_proto::Secret;
use muster_proto::text::excerpt;
use muster_proto::v1::Text;

const MOST_CHARS: usize = 240;

pub fn explain(error: &(dyn Error + 'static), keys: &[&Secret]) -> String {
    let mask = |text: &str| excerpt(&Text::marking(text, keys).masked(), MOST_CHARS);
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    let cause = chain.last().unwrap_or(error).to_string();
    let Some(code) = element(&cause, "Code") else {
        return mask(cause.trim_end_matches([':', ' ']));
    };
    let advice = match code {
        "InvalidAccessKeyId" | "SignatureDoesNotMatch" => {
            "check the secrets that `snapshots.s3` names, and its `region`"
        }
        "AccessDenied" => "let the key list the bucket, and get, put and delete its objects",
        "NoSuchBucket" => "make the bucket, or correct `snapshots.s3.bucket`",
        "AuthorizationHeaderMalformed" | "PermanentRedirect" => {
            "check `url` and `region` under `snapshots.s3`"
        }
        "RequestTimeTooSkewed" => "set this machine's clock",
        _ => element(&cause, "Message").unwrap_or("it gives no reason"),
    };
    mask(&format!("it answers {code}; {advice}"))
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_cut_to_its_code_and_never_shows_a_key() {
        let key = Secret::new("AKIAEXAMPLE");
        let explained = |answer: &str| explain(&std::io::Error::other(answer.to_owned()), &[&key]);
        assert_eq!(
            explained("403: <Error><Code>NoSuchBucket</Code><Key>AKIAEXAMPLE</Key></Error>"),
            "it answers NoSuchBucket; make the bucket, or correct `snapshots.s3.bucket`"
        );
        assert_eq!(
            explained("<Code>Quota</Code><Message>AKIAEXAMPLE has no room</Message>"),
            "it answers Quota; <secret> has no room"
        );
        assert_eq!(explained("a proxy saw AKIAEXAMPLE"), "a proxy saw <secret>");
    }
}
