<?php
// An ordinary checkout page, which knows nothing of double clicks.
session_start();

if ($_SERVER['REQUEST_METHOD'] === 'POST') {
    $order = json_decode(file_get_contents(getenv('BANK') . '/charge?for=' . urlencode($_POST['item'])))->id;
    session_regenerate_id();
    $_SESSION['order'] = $order;
    header("Location: /thanks.php?order=$order", true, 303);
    exit;
}
?>
<!doctype html>
<title>Checkout</title>
<form method="post" enctype="multipart/form-data">
  <input name="item">
  <button>Buy</button>
</form>
