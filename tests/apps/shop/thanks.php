<?php session_start(); ?>
<!doctype html>
<title>Thanks</title>
<h1><?= isset($_SESSION['order']) ? "Order {$_SESSION['order']} is yours" : 'Your session was lost' ?></h1>
