# A web app whose forms must survive a double click. docs/forms.md explains the preset.
upstream: ${APP_URL:-http://127.0.0.1:8000}
listen: 127.0.0.1:8080
store: sqlite:///idemgw.db
namespace: forms

# List only forms where submitting twice is always a mistake. Leave out a form such as "add one to the basket".
routes:
  - match: POST /checkout.php
    form: {session: PHPSESSID}

  - match: POST /orders/{order}/pay
    form: {session: sessionid}   # Django's cookie; Rails calls it _APP_session
    timeout: 60s                 # this one waits for a bank
    wait: 60s                    # a second click waits just as long

  - match: POST /claims/new
    form: {session: sessionid}
    max_request: 50MiB           # this form uploads photos
