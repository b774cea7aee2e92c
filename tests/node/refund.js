// Makes one refund with stripe-node for each [key, amount] given, and prints what became of them.
const Stripe = require("stripe");

const [port, charge, retries, calls] = process.argv.slice(2);
const stripe = new Stripe("sk_test_loopback", {
  host: "127.0.0.1",
  port,
  protocol: "http",
  telemetry: false,
  maxNetworkRetries: Number(retries),
});

async function refund([idempotencyKey, amount]) {
  try {
    const made = await stripe.refunds.create({ charge, amount }, idempotencyKey ? { idempotencyKey } : undefined);
    return { id: made.id };
  } catch (error) {
    return { raised: error.code, status: error.statusCode, message: error.message };
  }
}

(async () => {
  const results = [];
  for (const call of JSON.parse(calls)) results.push(await refund(call));
  process.stdout.write(JSON.stringify(results), () => process.exit());
})();
