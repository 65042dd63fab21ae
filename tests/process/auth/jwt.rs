//! Signed auth tokens (JWT).

use quorate_state::methods::*;
use quorate_state::proto::etcd::AuthUserDeleteRequest;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384, PKCS_ED25519};
use tempfile::TempDir;
use tonic::Code;

use super::assert_bad_token;
use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::logins::*;
use crate::support::requests::{key, put};

/// Writes the files `private` and `public`, and `other`, which holds an unrelated public key.
fn keys(algorithm: &'static rcgen::SignatureAlgorithm) -> TempDir {
    let (folder, [pair, other]) =
        (TempDir::new().unwrap(), [(); 2].map(|()| KeyPair::generate_for(algorithm).unwrap()));
    for (name, pem) in
        [("private", pair.serialize_pem()), ("public", pair.public_key_pem()), ("other", other.public_key_pem())]
    {
        std::fs::write(folder.path().join(name), pem).unwrap();
    }
    folder
}

fn flag(folder: &TempDir, options: &str) -> String {
    format!("--auth-token=jwt,{}", options.replace("key=", &format!("key={}/", folder.path().display())))
}

#[tokio::test]
async fn a_token_outlives_restarts_and_other_changes_but_not_its_user() {
    for (method, algorithm, checker) in [
        ("ES256", &PKCS_ECDSA_P256_SHA256, "pub-key=public"),
        ("ES384", &PKCS_ECDSA_P384_SHA384, "pub-key=public"),
        ("EdDSA", &PKCS_ED25519, "pub-key=public"),
        ("HS256", &PKCS_ED25519, "priv-key=private"),
    ] {
        let folder = keys(algorithm);
        let signer = flag(&folder, &format!("sign-method={method},ttl=1h,priv-key=private"));
        let mut member = Member::start_sole(&[CHEAP_HASHES, &signer]).await;
        let client = member.client().await;
        add_user(&client, "ann", &["a/"]).await;
        let root = enable_auth(&client).await;
        let tokens = [token_of(&client, "root").await, token_of(&client, "ann").await];
        add_user(&root, "bob", &[]).await;

        member.kill().await;
        member.flags.push(flag(&folder, &format!("sign-method={method},{checker}")));
        member.start().await_log("ready to serve").await;
        let client = member.connect().await;
        let forged = format!("{}.{}", tokens[0].rsplit_once('.').unwrap().0, tokens[1].rsplit_once('.').unwrap().1);
        let [root, ann, forger] =
            [&tokens[0], &tokens[1], &forged].map(|token| client.clone().with_token(token).unwrap());
        put(&ann, "a/1", method).await;
        assert_bad_token(forger.call(RANGE, key("a/1")).await);
        let refusal = authenticate(&client, "ann", &password_of("ann")).await.err().map(|status| status.code());
        assert_eq!(refusal, (method != "HS256").then_some(Code::Unimplemented));
        root.call(USER_DELETE, AuthUserDeleteRequest { name: "ann".into() }).await.unwrap();
        assert_bad_token(ann.call(RANGE, key("a/1")).await);
    }
}

#[tokio::test]
async fn keys_that_cannot_work_are_refused_with_the_cause() {
    let folder = keys(&PKCS_ECDSA_P256_SHA256);
    for (options, cause) in [
        ("sign-method=ES512,priv-key=private", "lacks the P-521 curve"),
        ("sign-method=ES384,priv-key=private", "priv-key holds no key for ES384"),
        ("sign-method=RS256,priv-key=private", "priv-key holds no key for RS256"),
        ("sign-method=ES256,priv-key=public", "priv-key holds no key for ES256"),
        ("sign-method=ES256,pub-key=private", "pub-key holds no key for ES256"),
        ("sign-method=ES256,priv-key=private,pub-key=other", "not a pair"),
        ("sign-method=HS256,priv-key=missing", "cannot read priv-key"),
    ] {
        assert_mentions(&Member::sole(&[&flag(&folder, options)]).start().failure().await, &["--auth-token", cause]);
    }
}
