//! `quorate consul token`.

use std::time::Duration;

use clap::Subcommand;
use quorate::flags::Failure;
use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_state::methods::{CONSUL_ADD_TOKEN, CONSUL_LIST_TOKENS, CONSUL_REVOKE_TOKEN};
use quorate_state::proto::consul::{AddTokenResponse, Empty, RevokeTokenRequest, Token};
use serde_json::json;

use crate::cli::connection::endpoints::Endpoints;
use crate::cli::output::{Output, table};
use crate::cli::services::plain;

#[derive(Subcommand)]
pub enum Action {
    /// Print a new token that has a user's rights. It cannot be shown again
    Create {
        #[arg(id = "owner", value_name = "USER")]
        user: String,
        /// What it is for
        #[arg(long, value_name = "TEXT", default_value = "")]
        description: String,
    },
    /// Print each token's id, user and description
    List,
    /// End a token at once
    Revoke {
        /// As `list` shows it
        id: String,
    },
}

impl Action {
    pub async fn run(self, endpoints: &Endpoints, output: Output) -> Result<(), Failure> {
        let client = endpoints.client().await?.0;
        match self {
            Self::Create { user, description } => {
                let token = Token { user, description, ..Token::default() };
                let AddTokenResponse { id, secret } = client.write(CONSUL_ADD_TOKEN, token).await.map_err(plain)?;
                eprintln!("note: the token's id is {id}; the token itself cannot be shown again");
                output.print(|| json!({ "id": id, "token": secret }), [&secret])?;
            }
            Self::List => {
                let tokens = client.read(CONSUL_LIST_TOKENS, Empty {}).await.map_err(plain)?.tokens;
                let json = |Token { id, user, description, created_ms, .. }: &Token| json!({ "id": id, "user": user, "description": description, "created_ms": created_ms });
                let row = |token: &Token| {
                    let days =
                        Tokio::wall_clock().saturating_sub(Duration::from_millis(token.created_ms)).as_secs() / 86_400;
                    [token.id.clone(), token.user.clone(), format!("{days}d"), token.description.clone()]
                };
                let headings = ["ID", "USER", "AGE", "DESCRIPTION"].map(str::to_owned);
                let lines = table([headings].into_iter().chain(tokens.iter().map(row)));
                output.print(|| json!({ "tokens": Vec::from_iter(tokens.iter().map(json)) }), lines)?;
            }
            Self::Revoke { id } => {
                client.write(CONSUL_REVOKE_TOKEN, RevokeTokenRequest { id: id.clone() }).await.map_err(plain)?;
                output.print(|| json!({ "revoked": id }), [format!("Revoked {id}.")])?;
            }
        }
        Ok(())
    }
}
