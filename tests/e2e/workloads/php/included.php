<?php
Farm\step($plan);
