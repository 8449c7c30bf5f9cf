"""Flash, test and measure MQTT devices."""
